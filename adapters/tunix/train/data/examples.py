"""Turns a dataset's row into the tokens that SFT, DPO or distillation trains on."""

import abc
import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from maxtext_vllm.adapters.tunix.train.data.image_parts import has_image_part, pictures_in
from maxtext_vllm.adapters.tunix.train.data.images import Images
from maxtext_vllm.adapters.tunix.train.data.messages import (
    ROLES,
    Messages,
    as_messages,
    column_named,
    require_object,
    template_options,
    texts_in,
)
from maxtext_vllm.adapters.tunix.train.data.pictures import Origin, Picture
from maxtext_vllm.adapters.tunix.train.data.turns import Chat, Tokens, common_length
from maxtext_vllm.adapters.tunix.train.settings.supervised import Settings
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError

logger = logging.getLogger(__name__)

type Part = str | Messages


@dataclasses.dataclass(frozen=True)
class Example:
    """One row's sequences. For DPO they are the chosen one and the rejected one."""

    sequences: Sequence[Tokens]
    place: str
    key: bytes
    pictures: Sequence[Picture] = ()

    @property
    def content(self) -> Any:
        return [
            (ids.tolist(), np.flatnonzero(np.diff(trained, prepend=False)).tolist())
            for ids, trained in self.sequences
        ] + list(self.pictures)


class _Maker(abc.ABC):
    """`columns` are the user's choice, if any. A sequence has at most `limit` tokens."""

    LAYOUTS: tuple[str, ...]  # The sets of columns that are looked for, in order.

    def __init__(
        self,
        settings: Settings,
        config: Config,
        tokenizer: Any,
        images: Images,
        columns: list[str],
        limit: int,
    ) -> None:
        self._settings = settings
        self._config = config
        self._tokenizer = tokenizer
        self._images = images
        self._layouts = [columns] if columns else [each.split() for each in self.LAYOUTS]
        self._limit = limit
        self._shapes: set[Any] = set()

    @abc.abstractmethod
    def __call__(
        self, columns: Any, dataset: str, place: str, origin: Origin
    ) -> Example | None: ...

    def check(self, columns: Any, dataset: str, place: str, origin: Origin) -> None:
        """Tries the chat template too, on the first row with each order of roles."""
        parts = self._parts(columns, place)
        template_options(columns, place)
        self._images.count(columns, origin, place)
        roles = tuple(isinstance(p, str) or tuple(m["role"] for m in p) for p in parts)
        if (shape := (roles, bool(columns.get("tools")))) not in self._shapes:
            self._shapes.add(shape)
            self(columns, dataset, place, origin)

    def _parts(self, columns: Any, place: str) -> list[Part]:
        require_object(columns, place)
        for layout in self._layouts:
            names = [column_named(columns, name, place) or "" for name in layout]
            if all(name and columns[name] is not None for name in names):
                return [_part(columns[name], name, place) for name in names]
        wanted = "; ".join(" and ".join(layout) for layout in self._layouts)
        raise ConfigError(
            f"{place} has values for {[k for k, v in columns.items() if v is not None]}, and needs "
            f"{wanted}. To name other columns, set train_data_columns=FIRST,SECOND."
        )

    def _is_chat(self, parts: Sequence[Part], place: str) -> bool:
        """Returns whether the row goes through the chat template. A lone text never does."""
        has_messages = not all(isinstance(part, str) for part in parts)
        if has_messages and not self._config.use_chat_template:
            raise ConfigError(f"{place} has chat messages, which need use_chat_template=true.")
        if self._config.use_chat_template and not self._tokenizer.chat_template:
            raise ConfigError(
                "The tokenizer has no chat template. Give one as chat_template_path, or set "
                "use_chat_template=false to train on texts as they are."
            )
        return self._config.use_chat_template

    def _opening(self, prompt: Part, columns: Any, place: str) -> Messages:
        """Puts first the system message that is a setting, or the row's column `system`."""
        self._settings.refuse_unread("add_eos", "on chats, which their template ends")
        messages = _spoken(prompt, "user")
        own = messages[0]["content"] if messages[0]["role"] == "system" else None
        column = columns.get(column_named(columns, "system", place))
        given = [each for each in (own, column, self._config.system_prompt) if each]
        if any(each != given[0] for each in given):
            raise ConfigError(f"{place} has two system messages. Drop one, or unset system_prompt.")
        return (
            messages if own or not given else [{"role": "system", "content": given[0]}, *messages]
        )

    def _chat(self, columns: Any, place: str) -> Chat:
        return Chat(self._tokenizer, template_options(columns, place), place, self._images.vision)

    def _plain(self, text: str, pictures: Sequence[Picture], place: str) -> list[int]:
        if pictures:
            raise ConfigError(
                f"{place} has an image, which needs the chat template. Give a prompt and a reply, "
                "with use_chat_template=true."
            )
        if self._config.system_prompt:
            raise ConfigError("system_prompt has no effect on plain texts. Unset it.")
        ids = list(self._tokenizer.encode(text))
        end = self._tokenizer.eos_token_id
        return ids + [end] * (self._settings.add_eos and end is not None and ids[-1:] != [end])


def _part(value: Any, name: str, place: str) -> Part:
    if messages := as_messages(value):
        if odd := [each["role"] for each in messages if each["role"] not in ROLES]:
            raise ConfigError(
                f"{place} has the role {odd[0]!r}, which a chat template may drop. Use one of "
                f"{', '.join(ROLES)}."
            )
        return messages
    if isinstance(value, int) and not isinstance(value, bool):  # An answer such as 42.
        return str(value)
    if not isinstance(value, str) or not value.strip():
        raise ConfigError(
            f"The {name} of {place} is {value!r:.80}. It must be a text, or a list of messages "
            "that each have a role and content."
        )
    return value


def _spoken(part: Part, role: str) -> Messages:
    return [{"role": role, "content": part}] if isinstance(part, str) else part


class Demonstrations(_Maker):
    """What to imitate: a conversation, a prompt with its completion, or a plain text."""

    LAYOUTS = (
        "messages",
        "conversations",
        "prompt completion",
        "prompt response",
        "prompt answer",
        "question answer",
        "text",
    )

    def __init__(self, *arguments: Any, completion_only: bool = True) -> None:
        super().__init__(*arguments)
        self._completion_only = completion_only
        self._has_cut = False

    @property
    def too_long(self) -> str:
        return f"that have nothing to train on in their first {self._limit} tokens"

    def _parts(self, columns: Any, place: str) -> list[Part]:
        parts = super()._parts(columns, place)
        if len(parts) > 2:
            raise ConfigError("train_data_columns must name one column, or a prompt and its reply.")
        replies = [] if isinstance(parts[-1], str) else parts[-1][len(parts) == 1 :]
        trained = (m["role"] == "assistant" and m.get("weight") != 0 for m in replies)
        if not isinstance(parts[-1], str) and not any(trained):
            raise ConfigError(f"{place} has no reply to train on. Add one, after a prompt.")
        return parts

    def __call__(self, columns: Any, dataset: str, place: str, origin: Origin) -> Example | None:
        sequences, pictures = self._sequences(self._parts(columns, place), columns, origin, place)
        if not self._completion_only:
            sequences = [Tokens.of(sequences[-1].ids.tolist(), 0)]
        # So an image that is cut has no trained token after it, and is not read.
        sequences = [each.without_images(self._images.vision) for each in sequences]
        if len(sequences[-1].ids) > self._limit and not self._has_cut:
            self._has_cut = True
            logger.warning(
                "Rows are cut to max_target_length, which is %d tokens. The first is %s, with %d.",
                self._limit,
                place,
                len(sequences[-1].ids),
            )
        kept = [cut for each in sequences if (cut := each.cut(self._limit)).trained.any()]
        return Example(kept, place, kept[-1].ids.tobytes(), pictures) if kept else None

    def _sequences(
        self, parts: list[Part], columns: Any, origin: Origin, place: str
    ) -> tuple[list[Tokens], list[Picture]]:
        first, *reply = parts
        pictures = self._images.pictures(columns, origin, place)
        if isinstance(first, str) and not reply:
            return [Tokens.of(self._plain(first, pictures, place), 0)], []
        if not self._is_chat(parts, place):
            ids = self._plain(f"{first}{reply[0]}", pictures, place)
            return [Tokens.of(ids, common_length(self._tokenizer.encode(first), ids))], []
        opening = self._opening(first, columns, place)
        messages = opening + (_spoken(reply[0], "assistant") if reply else [])
        messages = self._images.placed(messages, pictures, origin, place)
        turns = self._chat(columns, place).turns(messages, len(opening) if reply else 0)
        return turns, pictures_in(messages)


class Preferences(_Maker):
    """A prompt with a chosen and a rejected reply. With no prompt, it is what the two share."""

    LAYOUTS = "prompt chosen rejected", "question chosen rejected", "chosen rejected"

    def __init__(self, *arguments: Any, prompt_limit: int | None = None) -> None:
        super().__init__(*arguments)
        self._prompt_limit = prompt_limit

    @property
    def too_long(self) -> str:
        prompts = f", or a prompt of over {self._prompt_limit}" if self._prompt_limit else ""
        return f"that have over {self._limit} tokens{prompts}"

    def _parts(self, columns: Any, place: str) -> list[Part]:
        parts = super()._parts(columns, place)
        if len(parts) not in (2, 3):
            raise ConfigError(
                "train_data_columns must be chosen,rejected or prompt,chosen,rejected."
            )
        if isinstance(parts[-1], str) != isinstance(parts[-2], str):
            raise ConfigError(f"In {place}, one reply is a text and one is not. Write both alike.")
        return parts

    def __call__(self, columns: Any, dataset: str, place: str, origin: Origin) -> Example | None:
        parts = self._parts(columns, place)
        pictures = self._images.pictures(columns, origin, place)
        *given, chosen, rejected = parts
        if (not given and isinstance(chosen, str)) or not self._is_chat(parts, place):
            text = "".join(map(str, given))
            wholes = [
                self._plain(f"{text}{reply}", pictures, place) for reply in (chosen, rejected)
            ]
            prompt = self._tokenizer.encode(text) if given else wholes[0][:-1]
        else:
            chat = self._chat(columns, place)
            opening, replies = _split(given, *(_spoken(x, "assistant") for x in (chosen, rejected)))
            if not (opening and all(replies)):
                raise ConfigError(
                    f"{place} needs one prompt, and then two replies. Check its columns."
                )
            opening = self._opening(opening, columns, place)
            opening = self._images.placed(opening, pictures, origin, place)
            replies = [self._images.placed(reply, (), origin, place) for reply in replies]
            pictures = pictures_in(opening + replies[0] + replies[1])
            chat.require_tools_shown(opening)
            texts = [chat.replied(opening, reply) for reply in replies]
            prompt = chat.ids(texts[0][0], opening)
            pairs = zip(texts, replies, strict=True)
            wholes = [chat.ids(whole, opening + reply) for (_, whole), reply in pairs]
        shared = common_length(prompt, *wholes)
        if max(map(len, wholes)) > self._limit or shared > (self._prompt_limit or shared):
            return None
        key = np.array(prompt[:shared] or wholes[0]).tobytes()
        sides = [Tokens.of(whole, shared).without_images(self._images.vision) for whole in wholes]
        return Example(sides, place, key, pictures)


def _split(given: list[Part], chosen: Messages, rejected: Messages) -> tuple[Messages, list[Any]]:
    """Returns the prompt and the two replies. Some datasets repeat the prompt in each reply."""
    pairs = list(zip(chosen[:-1], rejected[:-1], strict=False))
    shared = next((n for n, (a, b) in enumerate(pairs) if a != b), len(pairs))
    replies = [chosen[shared:], rejected[shared:]]
    if not given:
        return chosen[:shared], replies
    prompt = _spoken(given[0], "user")
    if not shared or chosen[0]["role"] not in ("system", "user"):
        return prompt, [chosen, rejected]
    if prompt[-shared:] == chosen[:shared]:
        return prompt, replies
    repeated = "".join(texts_in(chosen[:shared]))
    is_within = all(text.strip() in repeated for text in texts_in(prompt))
    drops_image = has_image_part(prompt) and not has_image_part(chosen[:shared])
    return chosen[:shared] if is_within and not drops_image else [], replies
