"""Compiles a runtime's steps from shapes alone, for devices that need not be present."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from maxtext_vllm.runtime import pool
from maxtext_vllm.runtime.step import Runtime


def describe_weights(runtime: Runtime, stored: DTypeLike) -> None:
    layout = runtime.layout
    runtime.set_weights({path: layout.abstract(path, stored) for path in layout.declared})


def compile_layers(runtime: Runtime, size: int, pages: int) -> Iterator[tuple[slice, Any]]:
    """Each distinct program of a pass of `size` tokens, with the layers that it runs."""
    x, batch = _embed(runtime, size).out_info
    arrays = pool.shapes(runtime.layout, runtime.page_shapes(), pages)
    for layers, program in runtime.distinct_stages(size):
        lowered = program.lower(runtime.layer_weights[layers], x, list(arrays[layers]), batch)
        yield layers, lowered.compile()


def _embed(runtime: Runtime, size: int) -> Any:
    batch = jax.tree.map(lambda array: _everywhere(runtime, array), runtime.pack([], size))
    return runtime.embed.lower(runtime.end_weights, batch).compile()


def compile_head(runtime: Runtime) -> Any:
    rows, layout = runtime.row_buckets.largest, runtime.layout
    picked = np.zeros((rows, layout.config.vocab.embed_dim), layout.dtype)
    arguments = _everywhere(runtime, picked), _everywhere(runtime, np.int32(0))
    return runtime.head.lower(runtime.end_weights, *arguments, rows).compile()


def _everywhere(runtime: Runtime, array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=runtime.layout.split.sharding())
