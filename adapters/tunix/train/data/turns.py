"""Finds the tokens of the assistant's turns, with any chat template.

A turn is what the template adds to the prompt for it. Some templates write an earlier turn
differently once more has followed, as by dropping its reasoning. Such a turn gets a sequence of its
own, so each is learnt in the context in which the model will have to write it.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from maxtext_vllm.adapters.tunix.train.data.image_parts import pictures_in
from maxtext_vllm.adapters.tunix.train.data.messages import Messages, texts_in
from maxtext_vllm.adapters.tunix.train.data.vision import Vision
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.prompts import chat_text, encode


class Tokens(NamedTuple):
    ids: Int[np.ndarray, " length"]
    trained: Bool[np.ndarray, " length"]

    @classmethod
    def of(cls, ids: list[int], first_trained: int) -> "Tokens":
        """The very first token is never predicted."""
        return cls(np.array(ids, np.int32), np.arange(len(ids)) >= max(first_trained, 1))

    def cut(self, length: int) -> "Tokens":
        return Tokens(self.ids[:length], self.trained[:length])

    def without_images(self, vision: Vision | None) -> "Tokens":
        """Returns the same, with no token of an image among those that are trained on."""
        return (
            self._replace(trained=self.trained & (self.ids < vision.table.first_id))
            if vision
            else self
        )


def common_length(*sequences: Any) -> int:
    length = min(map(len, sequences))
    differs = np.ptp([each[:length] for each in sequences], axis=0) > 0
    return int(differs.argmax()) if differs.any() else length


def shows(text: str, messages: Any) -> bool:
    """Returns whether the text has anything of the messages, which a template may have quoted."""
    words = "".join(texts_in(messages)).split()
    return not words or any(word.strip("\"'{}[],") in text for word in words)


class Chat(NamedTuple):
    """Writes one row's messages. `options` are for the template, and `place` is for errors."""

    tokenizer: Any
    options: dict[str, Any]
    place: str
    vision: Vision | None = None

    @property
    def _question(self) -> Messages:
        return [
            {"role": "user", "content": [{"type": "text", "text": "?"}] if self.vision else "?"}
        ]

    def text(self, messages: Messages, *, as_prompt: bool) -> str:
        options = self.options | {"add_generation_prompt": as_prompt}
        return chat_text(self.tokenizer, messages, place=self.place, **options)

    def ids(self, text: str, messages: Messages) -> list[int]:
        """Encodes the text that was written for these messages."""
        plain = functools.partial(encode, self.tokenizer, add_special_tokens=False)
        if self.vision:
            return self.vision.ids(plain, text, pictures_in(messages), self.place)
        return plain(text)

    def require_tools_shown(self, messages: Messages) -> None:
        if "tools" in self.options:
            bare = self._replace(options=self.options | {"tools": None})
            if bare.text(messages, as_prompt=True) == self.text(messages, as_prompt=True):
                raise self._ignores("tools")

    def replied(self, opening: Messages, reply: Messages) -> tuple[str, str]:
        """Returns the prompt, and the whole text with the reply.

        Mistral's templates write the system message only while the user's turn is the last. There
        the reply is taken from a chat that has none.
        """
        prompt, whole = (
            self.text(opening, as_prompt=True),
            self.text(opening + reply, as_prompt=False),
        )
        if whole.startswith((prompt.rstrip(), self.text(opening, as_prompt=False))):
            return prompt, whole
        asked = self.text(self._question, as_prompt=True)
        if not (answered := self.text(self._question + reply, as_prompt=False)).startswith(asked):
            raise ConfigError(
                f"The chat template rewrites the prompt of {self.place} once a reply follows it. "
                "Give a chat_template_path that does not."
            )
        return prompt, prompt + answered.removeprefix(asked)

    def turns(self, messages: Messages, first: int = 0) -> list[Tokens]:
        """Returns sequences in which each of the assistant's turns from `first` on is trained once.

        As in OpenAI's files, a message with a `weight` of 0 is passed over.
        """
        sequences: list[Tokens] = []
        for index, message in list(enumerate(messages))[max(first, 1) :]:
            if message["role"] != "assistant" or message.get("weight") == 0:
                continue
            if not sequences:
                self.require_tools_shown(messages[:index])
            prompt, whole = self.replied(messages[:index], [message])
            self._require_shown(messages[index - 1], message, prompt)
            ids = self.ids(whole, messages[: index + 1])
            turn = Tokens.of(ids, common_length(self.ids(prompt, messages[:index]), ids))
            if sequences and np.array_equal(sequences[-1].ids, ids[: len(sequences[-1].ids)]):
                earlier = sequences.pop().trained
                turn.trained[: len(earlier)] = earlier
            sequences.append(turn)
        return sequences

    def _require_shown(self, before: Any, turn: Any, prompt: str) -> None:
        if turn.get("tool_calls"):
            silent = {key: value for key, value in turn.items() if key != "tool_calls"}
            if (
                len(
                    {self.text([*self._question, each], as_prompt=False) for each in (turn, silent)}
                )
                == 1
            ):
                raise self._ignores("tool calls")
        if before["role"] != "assistant" and not shows(prompt, before):
            raise self._ignores(f"message with the role {before['role']!r}")

    def _ignores(self, what: str) -> ConfigError:
        return ConfigError(
            f"The chat template ignores the {what} of {self.place}. Leave them out, or give a "
            "chat_template_path that shows them."
        )
