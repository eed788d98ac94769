"""The norms and RoPE of queries and keys, and the write to the KV cache, in one launch.

A program has some heads of one token: either queries, or keys with their values.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from maxtext_vllm.backends.gpu.device import Gpu, Launch
from maxtext_vllm.backends.gpu.kernels.tools import below, load_rows, rounded, store_rows, units_of
from maxtext_vllm.backends.paged import KVPages, slots_of_tokens
from maxtext_vllm.backends.xla import rope
from maxtext_vllm.backends.xla.heads import Heads, query_factors
from maxtext_vllm.model.architecture import AttentionConfig, Norm
from maxtext_vllm.model.batch import ForwardBatch
from maxtext_vllm.utils.integers import cdiv, next_power_of_2

_NUMBERS = 1024  # In a program.


@dataclasses.dataclass(frozen=True)
class _Heads:
    heads: int
    kv_heads: int
    dim: int
    padded_dim: int
    together: int  # Heads in a program.
    query_columns: int
    value_start: int
    columns: int
    turning: int  # Columns.
    run: int  # So many neighbours have their partners side by side too.
    interleaved: bool
    epsilon: float
    offset: float
    unit_qk: bool
    unit_values: bool


class _Tokens(NamedTuple):
    """What all layers share, and XLA computes once. Padding has a slot of -1."""

    cos: Any
    sin: Any
    query_factors: Any
    slots: Any


def position_and_write(
    gpu: Gpu, config: AttentionConfig, norm: Norm, heads: Heads, cache: KVPages, batch: ForwardBatch
) -> tuple[Array, KVPages]:
    """Returns the queries, and the cache with the keys and values, which are quarantined."""
    q, k, v = heads[:3]
    tokens, dim = len(q), config.head_dim
    parts = [q] if k is None or v is None else [q, k] if v is k else [q, k, v]
    # If these are the slices of one product, XLA makes no copy.
    joined = jnp.concatenate([part.reshape(tokens, -1) for part in parts], axis=1)
    kv_heads = 0 if k is None else config.kv_heads
    turning = int(dim * config.rope.fraction)
    padded = next_power_of_2(dim)
    together = min(max(_NUMBERS // padded, 1), next_power_of_2(config.heads))
    constants = _Heads(
        config.heads,
        kv_heads,
        dim,
        padded,
        together,
        query_columns=q.shape[2],
        value_start=joined.shape[1] - kv_heads * dim,
        columns=joined.shape[1],
        turning=turning,
        run=math.gcd(turning // 2, padded),
        interleaved=config.rope.interleaved,
        epsilon=norm.epsilon,
        offset=float(norm.offset),
        unit_qk=config.unit_qk,
        unit_values=config.unit_values,
    )
    angles = batch.positions, config.rope, turning, batch.rope_positions
    cos, sin = rope.cos_and_sin(*angles) if turning else (None, None)
    shared = _Tokens(
        cos,
        sin,
        query_factors(config, batch.positions) if config.temperature else None,
        slots_of_tokens(batch, cache.keys.shape[1]) if kv_heads else None,
    )
    launch = Launch(tokens * (cdiv(config.heads, together) + cdiv(kv_heads, together)))
    result = jax.ShapeDtypeStruct((tokens, config.heads, dim), q.dtype)
    inputs = joined, heads.query_scale, heads.key_scale, shared
    pages = (cache.keys, cache.scales) if kv_heads else (None, None)
    q, keys, scales = gpu.run(position_heads, constants, launch, inputs, pages, (result,))
    return q, KVPages(keys, scales=scales) if kv_heads else cache


@triton.jit
def position_heads(
    joined: tl.tensor,
    query_scale: "tl.tensor | None",
    key_scale: "tl.tensor | None",
    shared: _Tokens,
    pages: "tl.tensor | None",
    page_scales: "tl.tensor | None",
    queries: tl.tensor,
    c: tl.constexpr,
) -> None:
    query_blocks: tl.constexpr = (c.heads + c.together - 1) // c.together
    blocks: tl.constexpr = query_blocks + (c.kv_heads + c.together - 1) // c.together
    token = (tl.program_id(0) // blocks).to(tl.int64)
    block = tl.program_id(0) % blocks
    row = joined + token * c.columns
    if block < query_blocks:
        heads = block * c.together + tl.arange(0, c.together)
        real = below(heads, c.heads, c.together)
        q = _turned(row + heads * c.query_columns, real, query_scale, shared, token, c)
        if shared.query_factors is not None:
            q *= tl.load(shared.query_factors + token)
        store_rows(queries + (token * c.heads + heads) * c.dim, real, c.dim, q)
    elif pages is not None:
        _write(row, block - query_blocks, key_scale, shared, token, pages, page_scales, c)


@triton.jit
def _write(
    row: tl.tensor,
    block: tl.tensor,
    key_scale: "tl.tensor | None",
    shared: _Tokens,
    token: tl.tensor,
    pages: tl.tensor,
    page_scales: "tl.tensor | None",
    c: tl.constexpr,
) -> None:
    slot = tl.load(shared.slots + token).to(tl.int64)
    heads = block * c.together + tl.arange(0, c.together)
    real = (heads < c.kv_heads) & (slot >= 0)
    k = _turned(row + c.heads * c.query_columns + heads * c.dim, real, key_scale, shared, token, c)
    v = load_rows(row + c.value_start + heads * c.dim, real, c.dim, c.padded_dim).to(tl.float32)
    if c.unit_values:
        v = _rounded(v * _inverse_size(v, c), row)
    finite = (tl.abs(k) < float("inf")) & (tl.abs(v) < float("inf"))
    places = slot * (2 * c.kv_heads) + heads
    _store(pages, page_scales, places, real, tl.where(finite, k, float("nan")), c)
    _store(pages, page_scales, places + c.kv_heads, real, tl.where(finite, v, 0.0), c)


@triton.jit
def _turned(
    starts: tl.tensor,
    real: tl.tensor,
    scale: "tl.tensor | None",
    shared: _Tokens,
    token: tl.tensor,
    c: tl.constexpr,
) -> tl.tensor:
    """Returns heads after their norms and RoPE, rounded after each as the plain twin rounds."""
    columns = tl.arange(0, c.padded_dim)
    x = load_rows(starts, real, c.dim, c.padded_dim).to(tl.float32)
    if scale is not None:
        inverse = _inverse_size(x, c)
        gains = tl.load(scale + columns, columns < c.dim, 0.0).to(tl.float32) + c.offset
        x = _rounded(x * inverse * gains[None, :], starts)
    if c.turning > 0:
        half: tl.constexpr = c.turning // 2
        turns = columns < c.turning
        if c.interleaved:
            partners, pairs, first = columns ^ 1, columns // 2, columns % 2 == 0
        else:
            partners = tl.max_contiguous(tl.multiple_of((columns + half) % c.turning, c.run), c.run)
            pairs = tl.max_contiguous(tl.multiple_of(columns % half, c.run), c.run)
            first = columns < half
        mask = real[:, None] & turns[None, :]
        other = tl.load(starts[:, None] + partners[None, :], mask, 0.0).to(tl.float32)
        if scale is not None:
            gains = tl.load(scale + partners, turns, 0.0).to(tl.float32) + c.offset
            other = _rounded(other * inverse * gains[None, :], starts)
        cos = tl.load(shared.cos + token * half + pairs, turns, 1.0)
        sin = tl.load(shared.sin + token * half + pairs, turns, 0.0)
        x = _rounded(x * cos[None, :] + other * tl.where(first, -sin, sin)[None, :], starts)
    if c.unit_qk:
        x = _rounded(x * _inverse_size(x, c), starts)
    return x


@triton.jit
def _inverse_size(x: tl.tensor, c: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1) / c.dim + c.epsilon)[:, None]


@triton.jit
def _rounded(x: tl.tensor, like: tl.tensor) -> tl.tensor:
    return x.to(like.dtype.element_ty).to(tl.float32)


@triton.jit
def _store(
    pages: tl.tensor,
    page_scales: "tl.tensor | None",
    places: tl.tensor,
    real: tl.tensor,
    x: tl.tensor,
    c: tl.constexpr,
) -> None:
    """Stores heads, in 8 bits if the cache has scales."""
    if page_scales is not None:
        units = units_of(x, pages)
        tl.store(page_scales + places, units, real)
        x = rounded(x, units, pages)
    store_rows(pages + places * c.dim, real, c.dim, x)
