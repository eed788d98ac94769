"""Turns a request's new tokens into text, and never repeats its prompt.

The `DecodeStream` that vLLM uses starts from the prompt's text, unless that ends with U+FFFD, as it
does when the prompt ends within a character. Then the whole prompt comes out as the first new text.
This can go when the tokenizers library mends that.
"""

import contextlib
import contextvars
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from vllm.v1.engine.detokenizer import (
    BaseIncrementalDetokenizer,
    FastIncrementalDetokenizer,
    IncrementalDetokenizer,
    uses_fast_detokenizer,
)

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_MOST_BYTES = 4  # Of a character, and so the most tokens that one can take.

type Decode = Callable[[list[int]], str]

_GIVEN: contextvars.ContextVar[Decode | None] = contextvars.ContextVar("decode", default=None)


class TextStream:
    """Turns tokens into text, one at a time.

    A token's text depends on the tokens before it, so the last few are decoded with it.
    """

    def __init__(self, decode: Decode, prompt: Sequence[int]) -> None:
        self._decode = decode
        self._tokens = _context(decode, prompt)
        self._old = len(self._tokens)
        self._known = decode(self._tokens)

    def step(self, token: int) -> str:
        """Returns the whole characters that this token adds."""
        self._tokens.append(token)
        text = self._decode(self._tokens)
        whole = text.rstrip(_UNFINISHED)
        new = whole[len(os.path.commonprefix([self._known, whole])) :]  # noqa: RUF071
        if new:
            self._known = whole
        if new and whole == text:
            self._forget_old_tokens()
        return new

    def _forget_old_tokens(self) -> None:
        recent = self._tokens[self._old :]
        if (text := self._decode(recent)) and not text.endswith(_UNFINISHED):
            self._tokens, self._known = recent, text
        self._old = len(self._tokens)


def _context(decode: Decode, prompt: Sequence[int]) -> list[int]:
    """Returns the tokens of the prompt's last character: those so far, if it is unfinished.

    SentencePiece decodes a run of bytes as U+FFFD throughout if any part of it is cut.
    """
    shown = (token for token in reversed(prompt) if decode([token, token]))
    last = list(itertools.islice(shown, 2 * _MOST_BYTES))[::-1]
    for cut, size in itertools.product(range(_MOST_BYTES), range(1, _MOST_BYTES + 1)):
        whole = last[-cut - size : -cut or None]
        text = decode(whole)
        is_that_character = text == _UNFINISHED and len(whole) == len(text.encode())
        if is_that_character or not text.endswith(_UNFINISHED):
            return last[-cut:] if cut else whole
    return last[1 - _MOST_BYTES :]


class _FastDetokenizer(FastIncrementalDetokenizer):
    stream: Any

    def __init__(self, tokenizer: Any, request: Any) -> None:
        super().__init__(tokenizer, request)
        decode = functools.partial(
            self.tokenizer.decode, skip_special_tokens=self.skip_special_tokens
        )
        del self.stream  # Raises if vLLM has renamed it.
        self.stream = _DecodeStream(decode, request.prompt_token_ids or ())


class _DecodeStream(TextStream):
    def step(self, tokenizer: Any, token: int) -> str:  # type: ignore[override]
        return super().step(token)


class _GivenDetokenizer(BaseIncrementalDetokenizer):
    def __init__(self, decode: Decode, request: Any) -> None:
        super().__init__(request)
        self._stream = TextStream(decode, request.prompt_token_ids or ())

    def decode_next(self, next_token_id: int) -> str:
        return self._stream.step(next_token_id)


@contextlib.contextmanager
def decoding_with(decode: Decode | None) -> Iterator[None]:
    """Lets the requests that are added meanwhile stop at a string, though there is no tokenizer.

    vLLM loads one only from a folder or by name, and without one it ignores `stop`.
    """
    token = _GIVEN.set(decode)
    try:
        yield
    finally:
        _GIVEN.reset(token)


def detokenizer_for(tokenizer: Any, request: Any) -> Any:
    if decode := _GIVEN.get():
        return _GivenDetokenizer(decode, request)
    if uses_fast_detokenizer(tokenizer):
        return _FastDetokenizer(tokenizer, request)
    return IncrementalDetokenizer.from_new_request(tokenizer, request)
