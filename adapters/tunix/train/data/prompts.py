"""Turns a dataset's row into the text that the model is given."""

import copy
import dataclasses
import functools
import re
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

from maxtext_vllm.adapters.tunix.train.data.image_parts import pictures_in
from maxtext_vllm.adapters.tunix.train.data.images import Images
from maxtext_vllm.adapters.tunix.train.data.messages import (
    Messages,
    as_messages,
    column_named,
    require_object,
    template_options,
    texts_in,
    unpacked,
)
from maxtext_vllm.adapters.tunix.train.data.pictures import Origin, Picture, opened
from maxtext_vllm.adapters.tunix.train.data.turns import Chat
from maxtext_vllm.adapters.tunix.train.data.user_code import blaming, function_in, load_module
from maxtext_vllm.adapters.tunix.train.settings.common import Settings
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.prompts import encode
from maxtext_vllm.weights.hub import read_json

_QUESTIONS = ("prompt", "problem", "question", "prompts")
_INLINE_IMAGE = re.compile(r"'data:image/[^']*'")  # As `repr` writes a part's.
_MARKERS = (
    "reasoning_start_token",
    "reasoning_end_token",
    "solution_start_token",
    "solution_end_token",
)


@dataclasses.dataclass(frozen=True)
class Row:
    """`messages` is the prompt as the dataset has it, if that is a chat."""

    prompt: str
    length: int
    messages: Messages | None
    question: Any
    columns: dict[str, Any]
    dataset: str
    place: str
    pictures: Sequence[Picture] = ()

    @property
    def key(self) -> Hashable:
        return self.prompt, *self.pictures

    @property
    def content(self) -> Any:
        return self.prompt, self.columns, *self.pictures

    def copy_of(self, column: str) -> Any:
        """Returns a copy of a column's value.

        A group's samples share a row, and a reward function may change what it is given.
        """
        return copy.deepcopy(self.columns.get(column))


class PromptMaker:
    """A prompt may have `limit` tokens. `longest` has the most bytes in one that was only checked.

    `settings` may have `train-rl`'s keys for a template and a processor.
    """

    def __init__(self, settings: Settings, config: Config, tokenizer: Any, limit: int) -> None:
        self._settings = settings
        self._config = config
        self._tokenizer = tokenizer
        self.images = Images(settings, config, tokenizer)
        self.limit = limit
        self.longest = 0
        self.reads_options = True  # Whether a row's `tools` and the like reach the template.
        self._most_by_image = 0  # Tokens, in the rows that have been prepared.
        self._names: Any = None
        self._shapes: set[Any] = set()
        self._template_path = getattr(settings, "data_template_path", None)
        self._template = read_json(Path(self._template_path)) if self._template_path else None
        self._processor = None
        if path := getattr(settings, "dataset_processor_path", None):
            if config.system_prompt or settings.prompt_column:
                key = "system_prompt" if config.system_prompt else "prompt_column"
                raise ConfigError(f"dataset_processor_path makes the whole prompt. Unset {key}.")
            self._processor = function_in(load_module(path), "process_data")
        # Only a prompt that we templated is known to have its special tokens already.
        special = False if config.use_chat_template and not self._processor else None
        self.encode: Callable[[str], list[int]] = functools.partial(
            encode, tokenizer, add_special_tokens=special
        )

    @property
    def limit_key(self) -> str:
        return "max_prefill_predict_length" if self._config.prefill_limit else "max_target_length"

    @property
    def too_long(self) -> str:
        given = self._config.prefill_limit
        reason = f"{self.limit_key} allows" if given else "leave room for a completion"
        return f"whose prompt is over the {self.limit} tokens that {reason}"

    def ids(self, prompt: str, pictures: Sequence[Picture], place: str) -> list[int]:
        vision = self.images.vision
        if vision and (pictures or vision.processor.marker in prompt):
            return vision.ids(self.encode, prompt, pictures, place)
        return self.encode(prompt)

    def __call__(self, columns: Any, dataset: str, place: str, origin: Origin) -> Row | None:
        require_object(columns, place)
        given = None
        pictures = self.images.pictures(columns, origin, place)
        columns = _with_pictures(self.images.with_column(columns, origin), pictures, origin, place)
        if self._processor:
            with blaming(f"process_data, on {place},"):
                columns = self._processor(
                    dataset,
                    self._tokenizer,
                    self._template,
                    self._config,
                    opened(columns) if pictures else columns,
                )
            prompt = columns.get("prompts") if isinstance(columns, dict) else None
            if not isinstance(prompt, str) or not prompt.strip():
                raise ConfigError(
                    f"process_data must return a dict whose `prompts` is a text. For {place} it "
                    f"returned {columns!r:.200}."
                )
            question = columns.get("question")
            if origin.columns_in(columns, place):
                pictures = self.images.pictures(columns, origin, place)
                columns = _with_pictures(columns, pictures, origin, place)
        else:
            given, question = _prompt_and_question(columns, self._settings.prompt_column, place)
            asked = self._as_messages(given, place)
            if not isinstance(asked, str):
                asked = self.images.placed(asked, pictures, origin, place)
                pictures = pictures_in(asked)
                given = asked if pictures and isinstance(given, list) else given
            prompt = self._written(asked, columns, place)
        if taken := columns.keys() & {"completions", "tmvp_config"}:
            raise ConfigError(
                f"{place} has a column {min(taken)!r}, a name that a reward function is given "
                "for something else. Rename it."
            )
        if (length := len(self.ids(prompt, pictures, place))) > self.limit:
            return None
        if pictures:
            self._most_by_image = max(self._most_by_image, length // len(pictures))
        messages = given if isinstance(given, list) else None
        return Row(prompt, length, messages, question, columns, dataset, place, pictures)

    def check(self, columns: Any, dataset: str, place: str, origin: Origin) -> None:
        """Tries the chat template too, on the first row with each order of roles."""
        require_object(columns, place)
        columns = self.images.with_column(columns, origin)
        images = self.images.count(columns, origin, place)
        if self._processor:
            self.longest = self.limit
            return
        self._names = self._names or columns.keys()
        if others := columns.keys() ^ self._names:
            raise ConfigError(
                f"{place} and the first row differ in the column {min(others)!r}. Give every row "
                "the same columns, with null for no value."
            )
        given, _ = _prompt_and_question(columns, self._settings.prompt_column, place)
        written = f"{given}{columns.get('tools', '')}"
        size = len((_INLINE_IMAGE.sub("", written) if images else written).encode())
        self.longest = max(self.longest, size + images * self._most_by_image)
        shape = isinstance(given, str) or tuple(message["role"] for message in given)
        if shape not in self._shapes:
            self._shapes.add(shape)
            self(columns, dataset, place, origin)

    def text(self, question: str | Messages, columns: dict[str, Any], place: str) -> str:
        """Returns what the model is given for a question."""
        return self._written(self._as_messages(question, place), columns, place)

    def _as_messages(self, question: str | Messages, place: str) -> str | Messages:
        """Returns the chat that asks a question, or the question if there is to be no chat."""
        if not isinstance(question, str):
            if self._template is not None or not self._config.use_chat_template:
                raise ConfigError(
                    f"{place} has chat messages. They need use_chat_template=true, and "
                    "data_template_path unset."
                )
            return question
        if self._config.use_chat_template:
            return [{"role": "user", "content": self._filled(question)}]
        return question

    def _written(self, messages: str | Messages, columns: dict[str, Any], place: str) -> str:
        if isinstance(messages, str):
            return messages
        if not self._tokenizer.chat_template:
            raise ConfigError(
                "The tokenizer has no chat template. Set use_chat_template=false to send each "
                "prompt as it is, or tokenizer_path to an instruction-tuned model."
            )
        if self._config.system_prompt:
            system = [{"role": "system", "content": self._config.system_prompt}]
            messages = self.images.placed(system, (), Origin(), place) + messages
        options = template_options(columns, place) if self.reads_options else {}
        chat = Chat(self._tokenizer, options, place)
        chat.require_tools_shown(messages)
        return chat.text(messages, as_prompt=True)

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
                f"{self._template_path} is no template ({error!r}). It needs a "
                "SYSTEM_PROMPT, and a TEMPLATE with {question} and optionally {system_prompt}. "
                "Double any other brace."
            ) from None
        return text


def _with_pictures(
    columns: dict[str, Any], pictures: list[Picture], origin: Origin, place: str
) -> dict[str, Any]:
    """Returns the columns with pictures for their images, whose bytes would stay in memory."""
    for name in origin.columns_in(columns, place):
        is_list = isinstance(unpacked(columns[name]), list)
        columns = columns | {name: list(pictures) if is_list else pictures[0]}
    return columns


def _prompt_and_question(columns: dict[str, Any], named: str | None, place: str) -> tuple[Any, Any]:
    """Returns a row's prompt, and its bare question.

    Of several columns that could be the prompt, the first must have been made from the others. The
    next of them is then the bare question.
    """
    wanted = (named,) if named else _QUESTIONS
    found = [column for name in wanted if (column := column_named(columns, name, place))]
    if not (found or named) and (chat := as_messages(columns.get("messages"))):
        found = ["messages"]  # A reply at its end is an example, and no part of the prompt.
        columns = {"messages": chat[:-1] if chat[-1]["role"] == "assistant" else chat}
    if not found:
        raise ConfigError(
            f"{place} has no column named {named or 'prompt, question or problem'}, only "
            f"{list(columns)}. Set prompt_column to one of those, or set dataset_processor_path."
        )
    first, *rest = [name for name in found if columns[name] is not None] or found
    if not (prompt := as_prompt(columns[first])):
        raise ConfigError(
            f"The {first} of {place} is {columns[first]!r:.80}. It must be a text, or a list of "
            "messages that each have a role and content."
        )
    others = [name for name in rest if as_prompt(columns[name])]
    for other in others:
        whole = "\n".join(texts_in(prompt))
        if not all(text.strip() in whole for text in texts_in(as_prompt(columns[other]))):
            raise ConfigError(
                f"{place} has the columns {first} and {other}, which differ, and either could be "
                f"the prompt. Set prompt_column={first} or prompt_column={other}."
            )
    return prompt, columns[others[0]] if others else prompt


def as_prompt(value: Any) -> str | Messages | None:
    return as_messages(value) or (value if isinstance(value, str) and value.strip() else None)
