"""Turns a dataset's row into the text that the model is given."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from maxtext_vllm.adapters.tunix.train.inputs.settings import Settings
from maxtext_vllm.adapters.tunix.train.inputs.user_code import blaming, function_in, load_module
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.prompts import chat_text, encode
from maxtext_vllm.weights.hub import read_json

_QUESTIONS = ("prompt", "problem", "question", "prompts")
_MARKERS = (
    "reasoning_start_token",
    "reasoning_end_token",
    "solution_start_token",
    "solution_end_token",
)


@dataclasses.dataclass(frozen=True)
class Row:
    prompt: str
    question: Any
    columns: dict[str, Any]
    dataset: str
    place: str

    def copy_of(self, column: str) -> Any:
        """Returns a copy of a column's value.

        A group's samples share a row, and a reward function may change what it is given.
        """
        return copy.deepcopy(self.columns.get(column))


def prompt_encoder(
    settings: Settings, config: Config, tokenizer: Any
) -> Callable[[str], list[int]]:
    """Returns the function that turns a row's `prompt` into ids.

    Only a prompt that we templated is known to have its special tokens already.
    """
    templated = config.use_chat_template and not settings.dataset_processor_path
    return functools.partial(encode, tokenizer, add_special_tokens=False if templated else None)


def column_named(columns: Collection[str], name: str, place: str) -> str | None:
    """Returns the column with this name, or else with it but for case and outer spaces."""
    if name in columns:
        return name
    alike = [each for each in columns if each.strip().lower() == name.lower()]
    if len(alike) > 1:
        raise ConfigError(f"Any of the columns {alike} of {place} could be {name}. Rename one.")
    return next(iter(alike), None)


class PromptMaker:
    def __init__(self, settings: Settings, config: Config, tokenizer: Any) -> None:
        self._settings = settings
        self._config = config
        self._tokenizer = tokenizer
        path = settings.data_template_path
        self._template = read_json(Path(path)) if path else None
        self._processor = None
        if settings.dataset_processor_path:
            if config.system_prompt or settings.prompt_column:
                key = "system_prompt" if config.system_prompt else "prompt_column"
                raise ConfigError(f"dataset_processor_path makes the whole prompt. Unset {key}.")
            module = load_module(settings.dataset_processor_path)
            self._processor = function_in(module, "process_data")
        elif config.use_chat_template and not tokenizer.chat_template:
            raise ConfigError(
                "The tokenizer has no chat template. Set use_chat_template=false to send each "
                "prompt as it is, or tokenizer_path to an instruction-tuned model."
            )

    def __call__(self, columns: Any, dataset: str, place: str) -> Row:
        if not isinstance(columns, dict):
            raise ConfigError(f"{place} must be an object with a prompt, not {columns!r:.80}.")
        if self._processor:
            with blaming(f"process_data, on {place},"):
                columns = self._processor(
                    dataset, self._tokenizer, self._template, self._config, columns
                )
            prompt = columns.get("prompts") if isinstance(columns, dict) else None
            if not isinstance(prompt, str) or not prompt.strip():
                raise ConfigError(
                    f"process_data must return a dict whose `prompts` is a text. For {place} it "
                    f"returned {columns!r:.200}."
                )
            question = columns.get("question")
        else:
            given, question = _prompt_and_question(columns, self._settings.prompt_column, place)
            prompt = self._prompt(given, place)
        if taken := columns.keys() & {"completions", "tmvp_config"}:
            raise ConfigError(
                f"{place} has a column {min(taken)!r}, a name that a reward function is given "
                "for something else. Rename it."
            )
        return Row(prompt, question, columns, dataset, place)

    def _prompt(self, question: str | list[Any], place: str) -> str:
        if not isinstance(question, str):
            if self._template is not None or not self._config.use_chat_template:
                raise ConfigError(
                    f"{place} has chat messages. They need use_chat_template=true, and "
                    "data_template_path unset."
                )
            messages = question
        elif self._config.use_chat_template:
            messages = [{"role": "user", "content": self._filled(question)}]
        else:
            return question
        if self._config.system_prompt:
            messages = [{"role": "system", "content": self._config.system_prompt}, *messages]
        return chat_text(self._tokenizer, messages, place=place)

    def _filled(self, question: str) -> str:
        if self._template is None:
            return question
        markers = {name: getattr(self._settings, name) for name in _MARKERS}
        try:
            instruction = self._template["SYSTEM_PROMPT"].format(**markers)
            text: str = self._template["TEMPLATE"].format(
                system_prompt=instruction, question=question
            )
            if question not in text:
                raise KeyError("question")
        except (AttributeError, LookupError, ValueError) as error:
            raise ConfigError(
                f"{self._settings.data_template_path} is no template ({error!r}). It needs a "
                "SYSTEM_PROMPT, and a TEMPLATE with {question} and optionally {system_prompt}. "
                "Double any other brace."
            ) from None
        return text


def _prompt_and_question(columns: dict[str, Any], named: str | None, place: str) -> tuple[Any, Any]:
    """Returns a row's prompt, and its bare question.

    Of several columns that could be the prompt, the first must have been made from the others. The
    next of them is then the bare question.
    """
    wanted = (named,) if named else _QUESTIONS
    found = [column for name in wanted if (column := column_named(columns, name, place))]
    if not found:
        raise ConfigError(
            f"{place} has no column named {named or 'prompt, question or problem'}, only "
            f"{list(columns)}. Set prompt_column to one of those, or set dataset_processor_path."
        )
    first, *rest = [name for name in found if columns[name] is not None] or found
    prompt = columns[first]
    if not _is_prompt(prompt):
        raise ConfigError(
            f"The {first} of {place} is {prompt!r:.80}. It must be a text, or a list of messages "
            "that each have a role and content."
        )
    others = [name for name in rest if _is_prompt(columns[name])]
    whole = "\n".join(_texts(prompt))
    for other in others:
        if not all(text.strip() in whole for text in _texts(columns[other])):
            raise ConfigError(
                f"{place} has the columns {first} and {other}, which differ, and either could be "
                f"the prompt. Set prompt_column={first} or prompt_column={other}."
            )
    return prompt, columns[others[0]] if others else prompt


def _texts(value: Any) -> Iterator[str]:
    """Yields the texts within a text, a list of messages, or a message's list of parts."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for each in value:
            yield from _texts(each)
    elif isinstance(value, dict):
        yield from _texts(value.get("content") or value.get("text"))


def _is_prompt(value: Any) -> bool:
    if isinstance(value, str):
        return bool(value.strip())
    return isinstance(value, list) and bool(value) and all(map(_is_message, value))


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and {"role", "content"} <= value.keys()
