"""Keeps tpu-inference's general attention kernel away from three faults of its own.

Each function can go when the kernel is mended, which tests/backends/test_tpu_kernels.py notices.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from maxtext_vllm.utils.integers import cdiv

_INT16_MAX = 2**15 - 1


class Blocks(NamedTuple):
    """How many queries and keys the kernel fetches at once, and how many it multiplies at once."""

    queries: int
    keys: int
    computed_queries: int
    computed_keys: int


def may_skip_writes(num_tokens: int, window: int | None) -> bool:
    """Returns whether the kernel may leave some of a chunk's new keys out of the cache.

    It stores only those that the chunk's last block of queries fetches. So with a chunk that is
    longer than the window, the caller must store them.
    """
    return window is not None and num_tokens > window


def whole_blocks(sizes: Mapping[str, int]) -> Blocks:
    """Cuts the kernel's default sizes, so that it fetches a whole number of computed blocks.

    On a TPU7x it would otherwise take what lies past the end of its buffer for keys.
    """
    queries = min(sizes["bq_csz"], sizes["bq_sz"])
    keys = sizes["bkv_csz"]
    return Blocks(sizes["bq_sz"], sizes["bkv_sz"] // keys * keys, queries, keys)


def without_overflow(
    tables: Int[Array, "sequences width"], page_size: int, margin: int
) -> Int[Array, "sequences wider"]:
    """Widens the tables if a position plus `margin`, such as the window, could pass 16 bits.

    From v6 on the kernel counts in 16 bits wherever the tables' own positions fit in them.
    """
    width = tables.shape[1]
    if not width * page_size <= _INT16_MAX < width * page_size + margin:
        return tables
    return jnp.pad(tables, ((0, 0), (0, cdiv(_INT16_MAX + 1, page_size) - width)))
