"""Calls one reward function, and checks what it returns."""

import dataclasses
import inspect
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from maxtext_vllm.adapters.tunix.train.data.pictures import opened
from maxtext_vllm.adapters.tunix.train.data.user_code import awaited, blaming
from maxtext_vllm.adapters.tunix.train.rewards import arguments
from maxtext_vllm.adapters.tunix.train.rewards.arguments import Completion
from maxtext_vllm.adapters.tunix.train.rewards.chat_form import Watch
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError


@dataclasses.dataclass
class Result:
    """NaN stands for a completion that the function left to others. The rest is what it logged."""

    scores: list[float] = dataclasses.field(default_factory=list)
    metrics: list[tuple[str, float]] = dataclasses.field(default_factory=list)
    extras: dict[str, list[Any]] = dataclasses.field(default_factory=dict)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.append((name, float(value)))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        self.extras.setdefault(column, []).extend(values)


@dataclasses.dataclass(frozen=True)
class RewardFunction:
    name: str
    function: Callable[..., Any]
    config: Config
    _watch: Watch = dataclasses.field(default_factory=Watch, init=False)

    @property
    def _takes_one(self) -> bool:
        return arguments.VERL_ARGUMENT in inspect.signature(self.function).parameters

    def check(self, completion: Completion) -> None:
        """Raises if the function's arguments cannot be made from this one's row."""
        if self._takes_one:
            arguments.verl_arguments(completion)
        else:
            arguments.batch_arguments(self.function, [completion], self.config, 0)

    def __call__(self, completions: Sequence[Completion], step: int) -> Result:
        if self._takes_one:
            values = [self._call(arguments.verl_arguments(each)) for each in completions]
            values = [
                each.get("score", each) if isinstance(each, dict) else each for each in values
            ]
            return Result(self._checked(values, completions))
        form = self.config.reward_inputs
        if form != "auto" or not all(each.row.messages for each in completions):
            return self._scores(completions, step, as_messages=form == "messages")
        if not self._watch.wants_messages:
            # An empty text has no first letter to be taken for a message.
            filled = [each._replace(text=each.text or "?") for each in completions]
            try:
                result = self._scores(filled, step, as_messages=False, wrap=self._watch.text)
            except ConfigError:
                if not self._watch.wants_messages:
                    raise
            if not self._watch.wants_messages and all(each.text for each in completions):
                return result
        return self._scores(completions, step, as_messages=self._watch.wants_messages)

    def _scores(
        self,
        completions: Sequence[Completion],
        step: int,
        *,
        as_messages: bool,
        wrap: Callable[[str], str] = str,
    ) -> Result:
        result = Result()
        given = arguments.batch_arguments(self.function, completions, self.config, step)
        if as_messages:
            given["prompts"] = [each.prompt_messages for each in completions]
            given["completions"] = [each.messages for each in completions]
        else:
            given |= {name: list(map(wrap, given[name])) for name in ("prompts", "completions")}
        given |= {"log_metric": result.log_metric, "log_extra": result.log_extra}
        result.scores = self._checked(self._call(given), completions)
        return result

    def _call(self, given: dict[str, Any]) -> Any:
        with blaming(f"The reward function {self.name}, given {', '.join(given)},"):
            return awaited(self.function(**opened(arguments.accepted(self.function, given))))

    def _checked(self, result: Any, completions: Sequence[Completion]) -> list[float]:
        """Returns the rewards, and raises unless each is finite or None.

        Tunix would count a NaN as 0.
        """
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple) or len(values) != len(completions):
            raise ConfigError(
                f"The reward function {self.name} must return a list with one number for each "
                f"completion. Given {len(completions)}, it returned {result!r:.200}."
            )
        values = [each.tolist() if hasattr(each, "tolist") else each for each in values]
        for value, (row, text, *_) in zip(values, completions, strict=True):
            is_number = isinstance(value, numbers.Real | np.bool_) and math.isfinite(value)
            if not is_number and value is not None:
                raise ConfigError(
                    f"The reward function {self.name} must return finite numbers, or None. It gave "
                    f"{value!r:.50} for the completion {text!r:.200} of {row.place}."
                )
        return [math.nan if value is None else float(value) for value in values]
