"""Pallas takes 32-bit offsets for an array of up to 4 GiB, and Triton reads them as signed.

An offset counts elements, so it overflows in an array of bytes that is over 2 GiB, such as a
layer's 8-bit KV cache on a large GPU. This patch can go when Pallas counts elements, not bytes.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax._src.pallas.triton import lowering

from maxtext_vllm.compat.patch import patch


@functools.cache
def widen_for_bytes() -> None:
    patch(lowering, "_compute_offsets_from_indices")(_offsets)


def _offsets(original: Any, block_info: Any, nd_indexer: Any) -> Any:
    """Computes a byte array's offsets as an int16 array's. The dtype decides only their width."""
    array = block_info.full_shape_dtype
    if array.dtype.itemsize == 1:
        wider = array.update(dtype=jnp.dtype(jnp.int16))
        block_info = dataclasses.replace(block_info, full_shape_dtype=wider)
    return original(block_info, nd_indexer)
