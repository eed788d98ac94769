"""Prefills a long prompt in several chunks, each of which attends to those before."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from flax import struct

from maxtext_vllm.adapters.jetstream.engine_api import ExistingPrefix, ResultTokens
from maxtext_vllm.adapters.jetstream.token_utils import Tokens, chunk_and_pad_tokens


@struct.dataclass
class ChunkedTokens:
    padded_input_tokens: Tokens
    input_true_lengths: int
    common_prefix_tokens_after_prefill: np.ndarray


def gen_chunked_padded_tokens(
    tokens: Any,
    chunk_size: int,
    tokenizer: Any,
    existing_prefix_tokens: Any = None,
    jax_padding: bool = True,
) -> list[ChunkedTokens]:
    """Splits `tokens`, which has no padding and follows `existing_prefix_tokens`, into chunks."""
    before = np.asarray(() if existing_prefix_tokens is None else existing_prefix_tokens, np.int32)
    whole = np.concatenate([before, np.asarray(tokens, np.int32)])
    chunks, lengths, _ = chunk_and_pad_tokens(
        tokens, None, tokenizer.pad_id, False, chunk_size, [chunk_size], jax_padding=jax_padding
    )
    ends = len(before) + np.cumsum(lengths, dtype=int)
    return [
        ChunkedTokens(chunk, length, whole[:end])
        for chunk, length, end in zip(chunks, lengths, ends, strict=True)
    ]


def do_chunked_prefill(
    prefill_engine: Any,
    prefill_params: Any,
    chunked_tokens_list: Sequence[ChunkedTokens],
    existing_prefix: ExistingPrefix | None = None,
) -> tuple[dict[str, Any], ResultTokens]:
    """Prefills each chunk in turn, and returns the last one's prefix and first token."""
    if not prefill_engine.use_chunked_prefill:
        raise ValueError("Chunked prefill is off. Set use_chunked_prefill=true.")
    if not chunked_tokens_list:
        raise ValueError("The prompt is empty: there are no chunks.")
    for chunk in chunked_tokens_list:
        prefix, first = prefill_engine.prefill(
            params=prefill_params,
            existing_prefix=existing_prefix,
            padded_tokens=chunk.padded_input_tokens,
            true_length=chunk.input_true_lengths,
        )
        existing_prefix = ExistingPrefix(prefix["cache"], chunk.common_prefix_tokens_after_prefill)
    return prefix, first
