"""The user's reward functions. A completion's reward is their sum."""

import hashlib
import inspect
import json
import math
import numbers
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from maxtext_vllm.adapters.tunix.train.prompts import Row
from maxtext_vllm.adapters.tunix.train.settings import Settings
from maxtext_vllm.adapters.tunix.train.user_code import blaming, function_in, load_module
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError

MAXTEXT_ARGUMENT = "tmvp_config"


class Rewards:
    def __init__(self, settings: Settings, config: Config) -> None:
        if not settings.reward_functions:
            raise ConfigError(
                "train-rl has no reward of its own. Set reward_functions_path=FILE.py with "
                "reward_functions=NAME, or reward_functions=MODULE:NAME."
            )
        if len(set(settings.reward_functions)) < len(settings.reward_functions):
            raise ConfigError("reward_functions has a name twice. Give each once.")
        places = {name: _place(name, settings) for name in settings.reward_functions}
        if settings.reward_functions_path not in (None, *places.values()):
            raise ConfigError(
                "No name in reward_functions is from reward_functions_path. Unset it."
            )
        modules = {place: load_module(place) for place in dict.fromkeys(places.values())}
        self._functions = {
            name: function_in(modules[place], name.rpartition(":")[2])
            for name, place in places.items()
        }
        self._config = config
        self._processed = bool(settings.dataset_processor_path)
        files = (module.__file__ for module in modules.values())
        code = b"".join(Path(file).read_bytes() for file in files if file)
        self.digest = hashlib.sha256(code).hexdigest()[:16]

    def __call__(self, rows: Sequence[Row], completions: Sequence[str]) -> dict[str, np.ndarray]:
        """Each function's score for each completion. `rows` has one row for each."""
        scores = {}
        for name, function in self._functions.items():
            arguments = self._arguments(function, rows) | {"completions": list(completions)}
            with blaming(f"The reward function {name}, given {', '.join(arguments)},"):
                result = function(**_accepted(function, arguments))
            scores[name] = _checked(name, result, rows, completions)
        return scores

    def _arguments(self, function: Callable[..., Any], rows: Sequence[Row]) -> dict[str, Any]:
        names = dict.fromkeys(name for row in rows for name in row.columns)
        arguments: dict[str, Any] = {name: [row.copy_of(name) for row in rows] for name in names}
        if MAXTEXT_ARGUMENT in inspect.signature(function).parameters:
            arguments[MAXTEXT_ARGUMENT] = self._config
            if not self._processed:
                arguments["question"] = [row.question for row in rows]
                arguments["answer"] = [self._maxtext_answer(row) for row in rows]
        return arguments | {"prompts": [row.prompt for row in rows]}

    def _maxtext_answer(self, row: Row) -> str:
        """As MaxText's own processor gives it: a JSON list of the texts that count as right."""
        columns = row.columns
        found = [columns.get(name) for name in ("answer", "solution", "expected_answer")]
        if isinstance(columns.get("reward_model"), dict):
            found.insert(0, columns["reward_model"].get("ground_truth"))
        answers = [str(each) for each in found if each is not None]
        if columns.get("question_type") == "MCQ":
            raise ConfigError(
                f"{row.place} is multiple choice, and its options are not read from the question. "
                "Set dataset_processor_path to a file that lists the right answers."
            )
        if row.dataset == "openai/gsm8k":
            answers = [answer.rpartition("####")[2].strip() for answer in answers]
        return json.dumps(answers[:1] * 2)


def _place(name: str, settings: Settings) -> str:
    if place := name.rpartition(":")[0] or settings.reward_functions_path:
        return place
    raise ConfigError(
        f"reward_functions={name} does not say where it is. Set reward_functions_path=FILE.py, or "
        f"write MODULE:{name}."
    )


def _accepted(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return arguments
    return {name: value for name, value in arguments.items() if name in parameters}


def _checked(name: str, result: Any, rows: Sequence[Row], completions: Sequence[str]) -> np.ndarray:
    """Tunix would count a NaN as 0."""
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != len(rows):
        raise ConfigError(
            f"The reward function {name} must return a list with one number for each completion. "
            f"Given {len(rows)}, it returned {result!r:.200}."
        )
    for value, row, completion in zip(values, rows, completions, strict=True):
        if not isinstance(value, numbers.Real | np.bool_) or not math.isfinite(value):
            raise ConfigError(
                f"The reward function {name} must return finite numbers. It gave {value!r:.50} for "
                f"the completion {completion!r:.200} of {row.place}."
            )
    return np.array(values, np.float64)
