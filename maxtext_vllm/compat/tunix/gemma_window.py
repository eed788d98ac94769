"""Puts the sliding window of Tunix's Gemma where it belongs in a row that is padded on the left.

Tunix compares a query's position, which does not count padding, with the keys' columns, which do.
This can go when it compares like with like, as its Gemma 3 does.
"""

import functools
from types import ModuleType
from typing import Any

import jax.numpy as jnp

from maxtext_vllm.compat.on_import import when_imported
from maxtext_vllm.compat.patch import patch


@functools.cache
def place_window_by_column() -> None:
    when_imported("tunix.models.gemma.model", _patch)


def _patch(model: ModuleType) -> None:
    @patch(model, "_create_sliding_mask")
    def by_column(original: Any, segment_pos: Any, cache_len: int, sliding_window_size: int) -> Any:
        if segment_pos.shape[1] == cache_len:  # Whole rows, as a trainer gives them.
            segment_pos = jnp.broadcast_to(jnp.arange(cache_len), segment_pos.shape)
        return original(segment_pos, cache_len, sliding_window_size)
