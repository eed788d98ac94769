"""LoRA's two products, each one launch for all the matrices that share an input.

A tile of rows meets only the adapters that it has, up to their own ranks.
"""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from maxtext_vllm.backends.gpu.device import LEAST_SIDE, Gpu, Launch, tile_size
from maxtext_vllm.backends.gpu.kernels.tools import below, dot
from maxtext_vllm.lora.method import LoraStacks
from maxtext_vllm.quant.base import split_columns
from maxtext_vllm.utils.integers import cdiv

_SHORT_STEP = 256  # Up to so many rows, the depth is split among programs.
_MOST_SPLITS = 8


@dataclasses.dataclass(frozen=True)
class _Lora:
    matrices: int
    slots: int
    depth: int
    ranks: tuple[int, ...]  # That each matrix has room for.
    starts: tuple[int, ...]  # Of each matrix's columns, and their end.
    first_blocks: tuple[int, ...]  # The same in tiles.
    padded_rank: int
    tile_rows: int
    tile_rank: int
    tile_columns: int
    step: int
    splits: int


def lora_matmul(
    gpu: Gpu, x: Array, products: Sequence[Array], stacks: LoraStacks, slots: Array
) -> Sequence[Array]:
    rows, depth = x.shape
    widths = [each.shape[1] for each in products]
    ranks = tuple(a.shape[1] for a in stacks.a)
    tile_rank = min(tile_size(max(ranks)), 64)
    step = min(tile_size(depth), 128 if x.dtype.itemsize == 2 else 32)
    columns = 128 if x.dtype.itemsize == 2 else 32
    short = rows <= _SHORT_STEP
    c = _Lora(
        len(products),
        len(stacks.a[0]),
        depth,
        ranks,
        starts=(0, *itertools.accumulate(widths)),
        first_blocks=(0, *itertools.accumulate(cdiv(width, columns) for width in widths)),
        padded_rank=cdiv(max(ranks), tile_rank) * tile_rank,
        tile_rows=LEAST_SIDE if short else 64,
        tile_rank=tile_rank,
        tile_columns=columns,
        step=step,
        splits=min(cdiv(depth, 2 * step), _MOST_SPLITS) if short else 1,
    )
    a, b, used = map(tuple, stacks)
    tiles = cdiv(rows, c.tile_rows)
    programs = tiles * c.slots * c.matrices * c.padded_rank // tile_rank * c.splits
    low_rank = jax.ShapeDtypeStruct((c.matrices, c.splits, rows, c.padded_rank), jnp.float32)
    launch = Launch(programs, stages=3)
    (shrunk,) = gpu.run(shrink, c, launch, (x, a, used, slots, rows), results=(low_rank,))
    # If these are the slices of one product, XLA makes no copy.
    joined = jnp.concatenate(products, axis=1)
    launch = Launch(tiles * c.first_blocks[-1])
    (adapted,) = gpu.run(expand, c, launch, (shrunk, b, used, slots, rows), updated=(joined,))
    return split_columns(adapted, widths)


@triton.jit
def shrink(
    x: tl.tensor,
    a: tl.tuple,
    ranks: tl.tuple,
    slots: tl.tensor,
    count: tl.tensor,
    out: tl.tensor,
    c: tl.constexpr,
) -> None:
    """Multiplies a tile's rows of one slot by a part of its A, for one matrix."""
    rank_blocks: tl.constexpr = c.padded_rank // c.tile_rank
    steps: tl.constexpr = (c.depth + c.step - 1) // c.step
    share: tl.constexpr = (steps + c.splits - 1) // c.splits
    item = tl.program_id(0)
    split, item = item % c.splits, item // c.splits
    first_rank, item = item % rank_blocks * c.tile_rank, item // rank_blocks
    matrix, item = item % c.matrices, item // c.matrices
    slot, tile = item % c.slots, item // c.slots
    rows = (tile * c.tile_rows + tl.arange(0, c.tile_rows)).to(tl.int64)
    own = tl.load(slots + rows, rows < count, -1) == slot
    within = first_rank + tl.arange(0, c.tile_rank)
    for index in tl.static_range(c.matrices):
        wanted = (matrix == index) & (first_rank < tl.load(ranks[index] + slot))
        if wanted & (tl.max(own.to(tl.int32)) > 0):
            factor = a[index] + (slot * c.ranks[index] + within).to(tl.int64)[None, :] * c.depth
            total = tl.zeros((c.tile_rows, c.tile_rank), tl.float32)
            for step in range(split * share, tl.minimum((split + 1) * share, steps)):
                inner = step * c.step + tl.arange(0, c.step)
                in_depth = below(inner, c.depth, c.step)
                mask = own[:, None] & in_depth[None, :]
                xs = tl.load(x + rows[:, None] * c.depth + inner[None, :], mask, 0.0)
                mask = in_depth[:, None] & (within < c.ranks[index])[None, :]
                total = dot(xs, tl.load(factor + inner[:, None], mask, 0.0).to(xs.dtype), total)
            places = ((index * c.splits + split) * count + rows) * c.padded_rank
            tl.store(out + places[:, None] + within[None, :], total, own[:, None])


@triton.jit
def expand(
    shrunk: tl.tensor,
    b: tl.tuple,
    ranks: tl.tuple,
    slots: tl.tensor,
    count: tl.tensor,
    joined: tl.tensor,
    c: tl.constexpr,
) -> None:
    """Adds each row's update to a tile of one matrix's product."""
    blocks: tl.constexpr = c.first_blocks[c.matrices]
    block = tl.program_id(0) % blocks
    rows = (tl.program_id(0) // blocks * c.tile_rows + tl.arange(0, c.tile_rows)).to(tl.int64)
    of_rows = tl.load(slots + rows, rows < count, -1)
    for index in tl.static_range(c.matrices):
        if (block >= c.first_blocks[index]) & (block < c.first_blocks[index + 1]):
            columns = (block - c.first_blocks[index]) * c.tile_columns
            columns = columns + tl.arange(0, c.tile_columns)[None, :]
            mask = columns < c.starts[index + 1] - c.starts[index]
            total = _update(shrunk, b[index], ranks[index], of_rows, rows, count, columns, index, c)
            places = joined + rows[:, None] * c.starts[c.matrices] + c.starts[index] + columns
            mask &= (of_rows >= 0)[:, None]
            total += tl.load(places, mask, 0.0).to(tl.float32)
            tl.store(places, total.to(joined.dtype.element_ty), mask)


@triton.jit
def _update(
    shrunk: tl.tensor,
    b: tl.tensor,
    ranks: tl.tensor,
    of_rows: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    index: tl.constexpr,
    c: tl.constexpr,
) -> tl.tensor:
    width: tl.constexpr = c.starts[index + 1] - c.starts[index]
    total = tl.zeros((c.tile_rows, c.tile_columns), tl.float32)
    slot = tl.min(tl.where(of_rows >= 0, of_rows, c.slots))
    while slot < c.slots:
        own = (of_rows == slot)[:, None]
        for first_rank in range(0, tl.load(ranks + slot), c.tile_rank):
            within = first_rank + tl.arange(0, c.tile_rank)
            low_rank = tl.zeros((c.tile_rows, c.tile_rank), tl.float32)
            for split in tl.static_range(c.splits):
                places = ((index * c.splits + split) * count + rows) * c.padded_rank
                low_rank += tl.load(shrunk + places[:, None] + within[None, :], own, 0.0)
            mask = (within < c.ranks[index])[:, None] & (columns < width)
            first = (slot * c.ranks[index] + within).to(tl.int64)[:, None] * width
            factor = tl.load(b + first + columns, mask, 0.0)
            # Chosen, since 0 times another adapter's infinity would be NaN.
            total = tl.where(own, dot(low_rank.to(factor.dtype), factor, total), total)
        slot = tl.min(tl.where(of_rows > slot, of_rows, c.slots))
    return total
