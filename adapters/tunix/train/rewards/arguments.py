"""A reward function's arguments, in our form and in MaxText's, TRL's and verl's."""

import copy
import inspect
import json
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from maxtext_vllm.adapters.tunix.train.data.messages import Messages, column_named
from maxtext_vllm.adapters.tunix.train.data.prompts import Row
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError

MAXTEXT_ARGUMENT = "tmvp_config"
VERL_ARGUMENT = "solution_str"
_ANSWERS = ("answer", "solution", "expected_answer")  # In MaxText's order.


class Completion(NamedTuple):
    """What was written for a row. An agent's has the environment's `turns` between its own."""

    row: Row
    text: str
    ids: Sequence[int] = ()
    turns: Messages | None = None

    @property
    def messages(self) -> Messages:
        return copy.deepcopy(self.turns) or [{"role": "assistant", "content": self.text}]

    @property
    def prompt_messages(self) -> Messages:
        asked = [{"role": "user", "content": self.row.question or self.row.prompt}]
        return copy.deepcopy(self.row.messages) or asked


def batch_arguments(
    function: Callable[..., Any], completions: Sequence[Completion], config: Config, step: int
) -> dict[str, Any]:
    """Returns all that the function may take, with a list entry for each completion."""
    rows = [each.row for each in completions]
    parameters = inspect.signature(function).parameters
    names = dict.fromkeys(name for row in rows for name in row.columns)
    arguments: dict[str, Any] = {name: [row.copy_of(name) for row in rows] for name in names}
    for name in parameters.keys() | _ANSWERS:  # A function may take those from its **kwargs.
        if column := column_named(names, name, rows[0].place):
            arguments[name] = arguments[column]
    if MAXTEXT_ARGUMENT in parameters:
        arguments[MAXTEXT_ARGUMENT] = config
        if not config.dataset_processor_path:
            arguments["question"] = [row.question for row in rows]
            if "answer" in parameters or any(map(_answers, rows)):
                arguments["answer"] = [_maxtext_answer(row) for row in rows]
    state = types.SimpleNamespace(global_step=step, max_steps=config.unused["steps"])
    return arguments | {
        "prompts": [row.prompt for row in rows],
        "completions": [each.text for each in completions],
        "completion_ids": [list(each.ids) for each in completions],
        "trainer_state": state,
    }


def verl_arguments(completion: Completion) -> dict[str, Any]:
    """Returns the arguments of verl's `compute_score`, which takes one completion."""
    row = completion.row
    if not (answers := _answers(row)):
        raise ConfigError(f"{row.place} has no reward_model.ground_truth, nor an answer. Add one.")
    return {
        "data_source": row.columns.get("data_source", row.dataset),
        VERL_ARGUMENT: completion.text,
        "ground_truth": copy.deepcopy(answers[0]),
        "extra_info": row.copy_of("extra_info") or {},
    }


def accepted(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return arguments
    return {name: value for name, value in arguments.items() if name in parameters}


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
