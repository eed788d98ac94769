"""Lets one request stop at a string, in a vLLM engine that has no tokenizer.

vLLM loads a tokenizer only from a folder or by name, and without one it ignores `stop`. This can go
when an engine can be given a tokenizer as an object.
"""

import types
from collections.abc import Callable, Sequence
from typing import Any

from vllm.sampling_params import SamplingParams
from vllm.v1.engine.detokenizer import BaseIncrementalDetokenizer

from maxtext_vllm.compat.vllm.front_end.detokenizer import TextStream


class _Detokenizer(BaseIncrementalDetokenizer):
    def __init__(self, params: SamplingParams, stream: TextStream) -> None:
        super().__init__(types.SimpleNamespace(sampling_params=params))
        self._stream = stream

    def decode_next(self, next_token_id: int) -> str:
        return self._stream.step(next_token_id)


def watch_for_stop(
    engine: Any,
    request_id: str,
    params: SamplingParams,
    prompt: Sequence[int],
    decode: Callable[[list[int]], str],
) -> None:
    """Before the request's first step. `request_id` is the one that `add_request` returned."""
    state = engine.output_processor.request_states[request_id]
    state.detokenizer = _Detokenizer(params, TextStream(decode, prompt))
