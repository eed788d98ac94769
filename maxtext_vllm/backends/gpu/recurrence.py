"""The paged gated delta rule for NVIDIA GPUs.

A program keeps some columns of one head's state in registers while it goes through one sequence's
tokens. One launch takes the sequences with a single token, and another the rest, in chunks.

A state may lie in a page of 16-bit or 8-bit numbers. It is then kept exactly, in planes: the first
has the lowest bits of every float32, and so on.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array

from maxtext_vllm.backends.gpu.kernel_tools import Gpu, div_mod, load, store, tile_size
from maxtext_vllm.backends.paged import KVPages
from maxtext_vllm.backends.recurrence import (
    DeltaInputs,
    DeltaTokens,
    DeltaWeights,
    StatePages,
    one_chunk,
    one_token,
)
from maxtext_vllm.backends.xla.recurrence import convolved, recent_shape, state_size
from maxtext_vllm.model.architecture import DeltaNetConfig
from maxtext_vllm.model.batch import ForwardBatch
from maxtext_vllm.utils.integers import cdiv

_CHUNK = 32
_COLUMNS = 32


class _Sequences(NamedTuple):
    """Each sequence's tokens and state pages. A `source` of -1 starts from a state of zeros."""

    first_token: Any
    count: Any
    source: Any
    target: Any


@dataclasses.dataclass(frozen=True)
class GpuRecurrence:
    page_size: int
    gpu: Gpu
    name = "the Pallas kernel"
    borrows_pages = True

    def page(self, config: DeltaNetConfig, dtype: jnp.dtype) -> KVPages:
        return KVPages(jax.ShapeDtypeStruct((state_size(config),), jnp.float32))

    def fits(self, config: DeltaNetConfig, page: KVPages) -> bool:
        return math.prod(page.keys.shape) >= state_size(config) * _planes(page.keys.dtype)

    def __call__(
        self,
        config: DeltaNetConfig,
        inputs: DeltaInputs,
        weights: DeltaWeights,
        cache: KVPages,
        batch: ForwardBatch,
    ) -> tuple[Array, KVPages]:
        pool = cache.keys.reshape(len(cache.keys), -1)
        pages = StatePages.of(batch, self.page_size)
        planes = _planes(pool.dtype)
        size = planes * math.prod(recent_shape(config))
        stored = pool[pages.source, :size].reshape(-1, planes, *recent_shape(config))
        # Or XLA repeats this read in the last write, and copies the whole pool to do so.
        stored, pool = jax.lax.optimization_barrier((stored, pool))
        recent = jnp.where(pages.continues[:, None, None], _joined(jnp.unstack(stored, axis=1)), 0)
        tokens, recent = convolved(config, inputs, weights, recent, batch)

        starts = batch.query_start_loc
        source = jnp.where(pages.continues, pages.source, -1)
        sequences = _Sequences(starts[:-1], jnp.diff(starts), source, pages.target)
        flat = jax.tree.map(lambda x: x.reshape(len(x), -1), tokens)
        # float32 products do not use the matrix units, and 16-bit models can spare the last bits.
        exact = inputs.qkv.dtype == jnp.float32
        output = jnp.zeros_like(flat.v)
        for chunked in False, True:
            pool, output = self.gpu.launch(
                functools.partial(_recurrence_kernel, config, chunked, exact),
                tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (pool, output)),
                len(source) * config.value_heads * cdiv(config.value_dim, _columns(config)),
                warps=8 if chunked else 4,
                aliases={len(sequences) + len(flat): 0, len(sequences) + len(flat) + 1: 1},
            )(sequences, flat, pool, output)

        stored = jnp.stack(_split(recent, pool.dtype), axis=1).reshape(-1, size)
        targets = jnp.where(pages.used, pages.target, len(pool))
        pool = pool.at[targets, :size].set(stored, mode="drop")
        return output.reshape(tokens.v.shape), cache._replace(keys=pool.reshape(cache.keys.shape))


def _planes(dtype: jnp.dtype) -> int:
    return 4 // dtype.itemsize


def _columns(config: DeltaNetConfig) -> int:
    return min(tile_size(config.value_dim), _COLUMNS)


def _bits(dtype: jnp.dtype) -> jnp.dtype:
    return jnp.dtype(f"uint{8 * dtype.itemsize}")


def _joined(planes: Any) -> Array:
    width = 8 * planes[0].dtype.itemsize
    words = (
        jax.lax.bitcast_convert_type(plane, _bits(plane.dtype)).astype(jnp.uint32) << index * width
        for index, plane in enumerate(planes)
    )
    return jax.lax.bitcast_convert_type(functools.reduce(jnp.bitwise_or, words), jnp.float32)


def _split(x: Array, dtype: jnp.dtype) -> list[Array]:
    words = jax.lax.bitcast_convert_type(x, jnp.uint32)
    shifts = range(0, 32, 8 * dtype.itemsize)
    return [jax.lax.bitcast_convert_type((words >> n).astype(_bits(dtype)), dtype) for n in shifts]


def _dot(exact: bool, a: Array, b: Array, axes: tuple[int, int]) -> Array:
    precision = jax.lax.Precision.HIGHEST if exact else jax.lax.Precision.DEFAULT
    return jax.lax.dot_general(a, b, (((axes[0],), (axes[1],)), ((), ())), precision)


def _recurrence_kernel(
    config: DeltaNetConfig,
    chunked: bool,
    exact: bool,
    sequences: _Sequences,
    tokens: DeltaTokens,
    *refs: Any,
) -> None:
    pool_ref, output_ref = refs[-2:]
    width = _columns(config)
    rest, part = div_mod(pl.program_id(0), cdiv(config.value_dim, width))
    index, head = div_mod(rest, config.value_heads)
    first_token, count, source, target = (ref[index] for ref in sequences)

    @pl.when(count > 1 if chunked else count == 1)
    def run() -> None:
        rows = jnp.arange(tile_size(config.key_dim))
        columns = part * width + jnp.arange(width)
        real_rows = rows < config.key_dim
        real_columns = columns < config.value_dim
        key_columns = div_mod(head, config.group)[0] * config.key_dim + rows
        value_columns = head * config.value_dim + columns
        real = real_rows[:, None] & real_columns
        planes = _planes(pool_ref.dtype)
        area = config.key_dim * config.value_dim
        first = planes * (math.prod(recent_shape(config)) + head * area)
        places = [
            first + n * area + rows[:, None] * config.value_dim + columns for n in range(planes)
        ]

        def at(page: Array, place: Array) -> Any:
            return pool_ref.at[jnp.broadcast_to(page, place.shape), place]

        def load_tokens(indices: Array, present: Array) -> DeltaTokens:
            mask = present[:, None]
            heads = jnp.broadcast_to(head, indices.shape)

            def gate(ref: Any) -> Array:
                return triton.load(ref.at[indices, heads], mask=present, other=0)

            return DeltaTokens(
                load(tokens.q, indices, key_columns, mask, real_rows),
                load(tokens.k, indices, key_columns, mask, real_rows),
                load(tokens.v, indices, value_columns, mask, real_columns),
                gate(tokens.beta),
                gate(tokens.log_decay),
            )

        def chunk(step: Array, state: Array) -> Array:
            offsets = step * _CHUNK + jnp.arange(_CHUNK)
            indices = first_token + offsets
            own = load_tokens(indices, offsets < count)
            state, output = one_chunk(state, own, functools.partial(_dot, exact))
            store(
                output_ref, indices, value_columns, output, offsets[:, None] < count, real_columns
            )
            return state

        held = real & (source >= 0)
        page = jnp.maximum(source, 0)
        state = _joined([triton.load(at(page, place), mask=held, other=0) for place in places])
        if chunked:
            state = jax.lax.fori_loop(0, div_mod(count + _CHUNK - 1, _CHUNK)[0], chunk, state)
        else:
            token = first_token + jnp.arange(1)
            own = jax.tree.map(lambda x: x.sum(axis=0), load_tokens(token, token >= 0))
            state, output = one_token(state, own)
            store(output_ref, token, value_columns, output[None], real_columns)
        for place, plane in zip(places, _split(state, pool_ref.dtype), strict=True):
            triton.store(at(target, place), plane, mask=real)
