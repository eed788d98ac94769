"""Attention over each query's own list of keys. A program has some heads that share those keys."""

import dataclasses

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from maxtext_vllm.backends.gpu.device import Gpu, Launch, tile_size
from maxtext_vllm.backends.gpu.kernels.tools import MASKED, dot, load_lines, load_rows, store_rows
from maxtext_vllm.backends.paged import token_shape, value_dim
from maxtext_vllm.backends.sparse import Lines
from maxtext_vllm.backends.xla.sparse_attention import joined_splits
from maxtext_vllm.model.architecture import AttentionConfig
from maxtext_vllm.utils.integers import cdiv

_MOST_SUMS = 32 * 512  # Of a program's outputs, which stay in registers.
_LEAST_SPLIT = 128  # Keys.


@dataclasses.dataclass(frozen=True)
class _Lists:
    """A key has the columns of a value, and in latent attention a `rest`."""

    heads: int
    group: int
    rows: int
    blocks: int  # Of `rows` heads, in a group.
    dim: int
    value_dim: int
    padded_value_dim: int
    rest: int
    padded_rest: int
    value_start: int  # 0 where the values lead the keys.
    line: int
    tile: int
    scale: float


def sparse_attention(
    gpu: Gpu, config: AttentionConfig, q: Array, lines: Lines, addresses: Array, sinks: Array | None
) -> Array:
    tokens, heads, _ = q.shape
    parts, kv_heads, dim = token_shape(config)
    group, width = heads // kv_heads, value_dim(config)
    rows = min(tile_size(group), tile_size(_MOST_SUMS // tile_size(width) * 2 // q.dtype.itemsize))
    c = _Lists(
        heads,
        group,
        rows,
        cdiv(group, rows),
        dim,
        width,
        tile_size(width),
        dim - width,
        tile_size(dim - width),
        value_start=(parts - 1) * kv_heads * dim,
        line=lines.shape[1],
        tile=64 // q.dtype.itemsize,
        scale=float(config.query_scale),
    )
    keys, programs = addresses.shape[1], tokens * kv_heads * c.blocks
    splits = max(min(2 * gpu.multiprocessors // programs, keys // _LEAST_SPLIT), 1)
    ends = jnp.where(addresses < 0, 0, jnp.arange(1, keys + 1)).max(axis=1)
    outputs = jax.ShapeDtypeStruct(
        (tokens, splits, heads, width), jnp.float32 if splits > 1 else q.dtype
    )
    results = outputs, jax.ShapeDtypeStruct((tokens, splits, heads), jnp.float32)
    launch = Launch(programs * splits, warps=8 if rows * width > 4096 else 4, stages=2)
    found = gpu.run(
        attend_to_lists, c, launch, (q, lines, addresses, ends, keys, splits), (), results
    )
    if splits == 1 and sinks is None:
        output: Array = found[0][:, 0]
        return output
    return joined_splits(found[0], found[1], sinks).astype(q.dtype)


@triton.jit
def attend_to_lists(
    q: tl.tensor,
    lines: tl.tensor,
    addresses: tl.tensor,
    ends: tl.tensor,
    keys: tl.tensor,
    splits: tl.tensor,
    outputs: tl.tensor,
    log_totals: tl.tensor,
    c: tl.constexpr,
) -> None:
    each: tl.constexpr = c.heads // c.group * c.blocks
    part = (tl.program_id(0) // each).to(tl.int64)
    token = part // splits
    kv_head = tl.program_id(0) % each // c.blocks
    members = tl.program_id(0) % c.blocks * c.rows + tl.arange(0, c.rows)
    present = members < c.group
    heads = kv_head * c.group + members
    starts = q + (token * c.heads + heads) * c.dim
    own = load_rows(starts, present, c.value_dim, c.padded_value_dim)
    if c.rest:
        own_rest = load_rows(starts + c.value_dim, present, c.rest, c.padded_rest)
    peak = tl.full((c.rows,), MASKED, tl.float32)
    total = tl.zeros((c.rows,), tl.float32)
    mixed = tl.zeros((c.rows, c.padded_value_dim), tl.float32)
    end = tl.load(ends + token)
    for start in range(tl.program_id(0) // each % splits * c.tile, end, splits * c.tile):
        places = start + tl.arange(0, c.tile)
        found = tl.load(addresses + token * keys + places, places < end, -1)
        real = found >= 0
        vectors = lines + found.to(tl.int64) * c.line + kv_head * c.dim
        values = load_lines(vectors, real, c.value_dim, c.padded_value_dim, own)
        scores = dot(own, values.T)
        if c.rest:
            rest = load_lines(vectors + c.value_dim, real, c.rest, c.padded_rest, own)
            scores = dot(own_rest, rest.T, scores)
        if c.value_start:
            values = load_lines(vectors + c.value_start, real, c.value_dim, c.padded_value_dim, own)
        scores = tl.where(real[None, :], scores * c.scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        mixed = dot(weights.to(own.dtype), values, mixed * decay[:, None])
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
    rows = part * c.heads + heads
    empty = total == 0
    total = tl.where(empty, 1.0, total)
    store_rows(outputs + rows * c.value_dim, present, c.value_dim, mixed / total[:, None])
    tl.store(log_totals + rows, tl.where(empty, float("-inf"), peak + tl.log(total)), present)
