"""The indexer's choice: one kernel scores each token's keys, and another finds the best.

Both loop over the keys that a token has, so the cost does not follow the longest allowed context.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from maxtext_vllm.backends.gpu.device import Gpu, Launch, tile_size
from maxtext_vllm.backends.gpu.kernels.tools import dot, load_lines, load_rows, ordered
from maxtext_vllm.backends.paged import sequences_of_tokens
from maxtext_vllm.backends.sparse import Lines, Region
from maxtext_vllm.backends.xla.sparse_attention import IndexQueries
from maxtext_vllm.model.batch import ForwardBatch
from maxtext_vllm.utils.integers import cdiv, next_power_of_2

_MOST_SCORES = 2**27  # A longer step takes its tokens in turns.
_PROGRAMS = 4  # For each multiprocessor, where there are too few tokens to fill them.
_DIGIT_BITS = tl.constexpr(8)
_DIGITS = tl.constexpr(256)


@dataclasses.dataclass(frozen=True)
class _Index:
    heads: int
    padded_heads: int
    dim: int
    padded_dim: int
    top_k: int
    line: int
    first: int
    span: int
    stride: int
    page_size: int
    page_lines: int
    tile: int = 64
    scan: int = 2048  # The scores that a program looks at together.


def top_keys(
    gpu: Gpu, top_k: int, queries: IndexQueries, lines: Lines, region: Region, batch: ForwardBatch
) -> Array:
    tokens, heads, dim = queries.q.shape
    layout = region.first, region.span, region.stride, region.page_size, region.page_lines
    c = _Index(heads, tile_size(heads), dim, tile_size(dim), top_k, lines.shape[1], *layout)
    tables = region.tables(batch)
    most = region.most(batch)

    def choose(own: tuple[Any, ...]) -> Array:
        count = len(own[-1])
        splits = min(cdiv(_PROGRAMS * gpu.multiprocessors, count), cdiv(most, c.tile))
        inputs = *own, lines, tables, tables.shape[1], most, splits
        result = jax.ShapeDtypeStruct((count, most), jnp.int32)
        (scores,) = gpu.run(score_keys, c, Launch(count * splits, stages=2), inputs, (), (result,))
        result = jax.ShapeDtypeStruct((count, top_k), jnp.int32)
        launch = Launch(count, warps=8)
        chosen: Array = gpu.run(best_keys, c, launch, (scores, own[-1], most), (), (result,))[0]
        return chosen

    operands = *queries, sequences_of_tokens(batch), region.counts(batch)
    turn = max(next_power_of_2(_MOST_SCORES // most + 1) // 2, 1)
    if tokens <= turn:
        return choose(operands)

    def in_turns(x: Array) -> Array:
        padded = jnp.pad(x, [(0, -tokens % turn)] + [(0, 0)] * (x.ndim - 1))
        return padded.reshape(-1, turn, *x.shape[1:])

    chosen: Array = jax.lax.map(choose, jax.tree.map(in_turns, operands))
    return chosen.reshape(-1, top_k)[:tokens]


@triton.jit
def score_keys(
    q: tl.tensor,
    weights: tl.tensor,
    sequences: tl.tensor,
    counts: tl.tensor,
    lines: tl.tensor,
    tables: tl.tensor,
    table_width: tl.tensor,
    most: tl.tensor,
    splits: tl.tensor,
    scores: tl.tensor,
    c: tl.constexpr,
) -> None:
    """Writes integers that are ordered as the scores are. A token that keeps all keys gets none."""
    token = (tl.program_id(0) // splits).to(tl.int64)
    count = tl.load(counts + token)
    heads = tl.arange(0, c.padded_heads)
    own = load_rows(q + (token * c.heads + heads) * c.dim, heads < c.heads, c.dim, c.padded_dim)
    factors = tl.load(weights + token * c.heads + heads, heads < c.heads, 0.0)
    table = tables + tl.load(sequences + token).to(tl.int64) * table_width
    end = tl.where(count > c.top_k, count, 0)
    for start in range(tl.program_id(0) % splits * c.tile, end, splits * c.tile):
        indices = start + tl.arange(0, c.tile)
        real = indices < count
        last = (indices + 1) * c.stride - 1
        pages = tl.load(table + last // c.page_size, real, 0).to(tl.int64)
        addresses = pages * c.page_lines + c.first + last % c.page_size // c.stride * c.span
        keys = load_lines(lines + addresses * c.line, real, c.dim, c.padded_dim, own)
        products = dot(keys, own.T)
        sums = tl.sum(tl.where(products < 0, 0.0, products) * factors[None, :], 1)
        sums = tl.where(sums == 0, 0.0, sums)  # -0 would rank lower.
        tl.store(scores + token * most + indices, ordered(sums), real)


@triton.jit
def best_keys(
    all_scores: tl.tensor, counts: tl.tensor, most: tl.tensor, chosen: tl.tensor, c: tl.constexpr
) -> None:
    """Finds the least score that is kept, a digit at a time. Then writes the keys that reach it."""
    token = tl.program_id(0).to(tl.int64)
    count = tl.load(counts + token)
    scores, out = all_scores + token * most, chosen + token * c.top_k
    lanes = tl.arange(0, c.scan)
    if count <= c.top_k:
        for start in range(0, c.top_k, c.scan):
            places = start + lanes
            tl.store(out + places, tl.where(places < count, places, -1), places < c.top_k)
    else:
        digits = tl.arange(0, _DIGITS)
        least = tl.zeros((), tl.int32)  # Its leading digits, so far.
        ties = tl.full((), c.top_k, tl.int32)  # How many of the keys with those are to be kept.
        for shift in tl.static_range(32 - _DIGIT_BITS, -1, -_DIGIT_BITS):
            found = tl.zeros((_DIGITS,), tl.int32)
            for start in range(0, count, c.scan):
                real = start + lanes < count
                leading = tl.load(scores + start + lanes, real, 0) >> shift
                if shift == 32 - _DIGIT_BITS:  # It has the sign.
                    found += tl.histogram(leading + _DIGITS // 2, _DIGITS, real)
                else:
                    alike = real & (leading >> _DIGIT_BITS == least)
                    found += tl.histogram(leading & (_DIGITS - 1), _DIGITS, alike)
            digit = tl.max(tl.where(tl.cumsum(found, 0, reverse=True) >= ties, digits, 0))
            ties -= tl.sum(tl.where(digits > digit, found, 0))
            least = digit - _DIGITS // 2 if shift == 32 - _DIGIT_BITS else least * _DIGITS + digit
        written = tl.zeros((), tl.int32)
        for start in range(0, count, c.scan):
            real = start + lanes < count
            own = tl.load(scores + start + lanes, real, 0)
            tied = (real & (own == least)).to(tl.int32)
            kept = (real & (own > least)) | ((tied > 0) & (tl.cumsum(tied, 0) <= ties))
            tl.store(out + written + tl.cumsum(kept.to(tl.int32), 0) - 1, start + lanes, kept)
            written += tl.sum(kept.to(tl.int32))
            ties -= tl.sum(tied)
