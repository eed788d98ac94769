"""The user's reward functions. A completion's reward is their sum."""

import hashlib
import inspect
import itertools
import json
import math
import numbers
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from maxtext_vllm.adapters.tunix.train.inputs.prompts import Row, column_named
from maxtext_vllm.adapters.tunix.train.inputs.settings import Settings
from maxtext_vllm.adapters.tunix.train.inputs.user_code import blaming, function_in, load_module
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError

MAXTEXT_ARGUMENT = "tmvp_config"
_ANSWERS = ("answer", "solution", "expected_answer")  # In MaxText's order.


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
        """Returns each function's score for each completion. `rows` has one row for each."""
        scores = {}
        for name, function in self._functions.items():
            arguments = self._arguments(function, rows) | {"completions": list(completions)}
            with blaming(f"The reward function {name}, given {', '.join(arguments)},"):
                result = function(**_accepted(function, arguments))
            scores[name] = _checked(name, result, rows, completions)
        return scores

    def check(self, rows: Sequence[Row]) -> None:
        """Raises if a function's arguments cannot be made from one of the rows."""
        for function, row in itertools.product(self._functions.values(), rows):
            self._arguments(function, [row])

    def _arguments(self, function: Callable[..., Any], rows: Sequence[Row]) -> dict[str, Any]:
        parameters = inspect.signature(function).parameters
        names = dict.fromkeys(name for row in rows for name in row.columns)
        arguments: dict[str, Any] = {name: [row.copy_of(name) for row in rows] for name in names}
        for name in parameters.keys() | _ANSWERS:  # A function may take those from its **kwargs.
            if column := column_named(names, name, rows[0].place):
                arguments[name] = arguments[column]
        if MAXTEXT_ARGUMENT in parameters:
            arguments[MAXTEXT_ARGUMENT] = self._config
            if not self._processed:
                arguments["question"] = [row.question for row in rows]
                if "answer" in parameters or any(map(_answers, rows)):
                    arguments["answer"] = [_maxtext_answer(row) for row in rows]
        return arguments | {"prompts": [row.prompt for row in rows]}


def _answers(row: Row) -> list[Any]:
    """Returns the value of each column that may hold the answer, best first."""
    names = (column_named(row.columns, name, row.place) for name in _ANSWERS)
    found = [row.columns[name] for name in names if name]
    nested = row.columns.get("reward_model")
    if isinstance(nested, dict) and "ground_truth" in nested:
        found.insert(0, nested["ground_truth"])
    return found


def _maxtext_answer(row: Row) -> str:
    """Returns the answer as MaxText's processor does: a JSON list of the texts that are right."""
    if row.columns.get("question_type") == "MCQ":
        raise ConfigError(
            f"{row.place} is multiple choice, and its options are not read from the question. "
            "Set dataset_processor_path to a file that lists the right answers."
        )
    if not (found := _answers(row)):
        raise ConfigError(
            f"A reward function takes `answer`, but {row.place} has no column named "
            f"{' or '.join(_ANSWERS)}, only {list(row.columns)}. Rename one, or drop the parameter."
        )
    answer: Any = next((each for each in found if each is not None), [])
    if isinstance(answer, list):
        return json.dumps([str(each) for each in answer])
    text = str(answer)
    if row.dataset == "openai/gsm8k":
        text = text.rpartition("####")[2].strip()
    return json.dumps([text] * 2)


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
    """Returns a function's rewards, and raises unless each completion has a finite one.

    Tunix would count a NaN as 0.
    """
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
