"""Lets one request stop at a string, in a vLLM engine that has no tokenizer.

vLLM loads a tokenizer only from a folder or by name, and without one it ignores `stop`. This can go
when an engine can be given a tokenizer as an object.
"""

import types
from collections.abc import Callable, Sequence
from typing import Any

from vllm.sampling_params import SamplingParams
from vllm.v1.engine.detokenizer import BaseIncrementalDetokenizer

_CONTEXT = 5  # Tokens of the prompt. They decide whether the first new word has a space before it.


class _Detokenizer(BaseIncrementalDetokenizer):
    def __init__(
        self, params: SamplingParams, prompt: Sequence[int], decode: Callable[[list[int]], str]
    ) -> None:
        super().__init__(types.SimpleNamespace(sampling_params=params))
        self._decode = decode
        self._read = list(prompt[-_CONTEXT:])
        self._unread: list[int] = []

    def decode_next(self, next_token_id: int) -> str:
        self._unread.append(next_token_id)
        new = self._decode(self._read + self._unread)[len(self._decode(self._read)) :]
        if not new or new.endswith("\N{REPLACEMENT CHARACTER}"):  # Part of a character, so far.
            return ""
        self._read = self._unread
        self._unread = []
        return new


def watch_for_stop(
    engine: Any,
    request_id: str,
    params: SamplingParams,
    prompt: Sequence[int],
    decode: Callable[[list[int]], str],
) -> None:
    """Before the request's first step. `request_id` is the one that `add_request` returned."""
    state = engine.output_processor.request_states[request_id]
    state.detokenizer = _Detokenizer(params, prompt, decode)
