"""Grouped products for experts, with gradients, as Pallas kernels for Triton.

Each program finds its own tile from the groups' sizes, so a product is one launch of a fixed size.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Int

from maxtext_vllm.backends.gpu.device import LEAST_SIDE, Gpu, tile_size
from maxtext_vllm.backends.gpu.pallas.tools import below, div_mod, dot, down, launch, load, store
from maxtext_vllm.utils.integers import cdiv, next_power_of_2


class Tiling(NamedTuple):
    rows: int
    depth: int
    width: int
    warps: int
    stages: int


def tiling_for(gpu: Gpu, rows: int, shape: tuple[int, ...], dtype: jnp.dtype) -> Tiling:
    """Returns the tile sizes for a product.

    With few rows to a group, reading the kernels is the bottleneck, so many narrow programs share
    that work.
    """
    groups, depth, width = shape
    usual = cdiv(rows, groups)
    if dtype.itemsize > 2:  # float32 does not use the matrix units.
        tiling = Tiling(LEAST_SIDE if usual <= 16 else 64, 32, 64, warps=4, stages=2)
    elif usual <= 8:
        tiling = Tiling(LEAST_SIDE, 128, 64, warps=4, stages=4)
    elif usual <= 64:
        tiling = Tiling(64, 64, 128, warps=4, stages=4)
    elif gpu.shared_memory >= 200 * 1024:
        tiling = Tiling(128, 64, 256, warps=8, stages=4)
    else:
        tiling = Tiling(128, 64, 128, warps=8, stages=3)
    return tiling._replace(
        depth=min(tiling.depth, tile_size(depth)), width=min(tiling.width, tile_size(width))
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def grouped_matmul(
    gpu: Gpu,
    x: Float[Array, "rows depth"],
    kernels: Float[Array, "groups depth width"],
    group_sizes: Int[Array, " groups"],
) -> Float[Array, "rows width"]:
    """Multiplies the first `group_sizes[0]` rows by `kernels[0]`, and so on. Later rows give 0."""
    return _multiply(gpu, x, kernels, group_sizes, transposed=False)


def _forward(gpu: Gpu, *operands: Array) -> tuple[Array, tuple[Array, ...]]:
    return grouped_matmul(gpu, *operands), operands


def _backward(gpu: Gpu, operands: tuple[Array, ...], dy: Array) -> tuple[Array, Array, None]:
    x, kernels, group_sizes = operands
    dx = _multiply(gpu, dy, kernels, group_sizes, transposed=True)
    return dx, _kernels_gradient(gpu, x, dy, group_sizes, kernels.dtype), None


grouped_matmul.defvjp(_forward, _backward)


def _multiply(gpu: Gpu, x: Array, kernels: Array, group_sizes: Array, transposed: bool) -> Array:
    groups, depth, width = kernels.shape
    if transposed:
        depth, width = width, depth
    tiling = tiling_for(gpu, len(x), (groups, depth, width), x.dtype)
    max_tiles = min(len(x) // tiling.rows + groups + 1, len(x))
    multiply = launch(
        gpu,
        functools.partial(_multiply_tile, tiling, transposed),
        jax.ShapeDtypeStruct((len(x), width), x.dtype),
        max_tiles * cdiv(width, tiling.width),
        warps=tiling.warps,
        stages=tiling.stages,
    )
    return multiply(x, kernels.reshape(-1, kernels.shape[-1]), group_sizes)


class Tile(NamedTuple):
    """One program's part of a product. `real` and `in_width` mask its rows and columns."""

    tiling: Tiling
    group: Array
    rows: Array
    real: Array
    columns: Array
    in_width: Array | None
    has_group: Array


def _load_sizes(sizes_ref: Any) -> tuple[Array, Array]:
    """Returns the groups' indices and sizes, padded with at least one empty group."""
    count = sizes_ref.shape[0]
    groups = jnp.arange(next_power_of_2(count + 1))
    return groups, triton.load(sizes_ref.at[groups], mask=groups < count, other=0)


def _multiply_tile(
    tiling: Tiling,
    transposed: bool,
    x_ref: Any,
    kernels_ref: Any,
    sizes_ref: Any,
    y_ref: Any,
) -> None:
    num_rows, width = y_ref.shape
    num_groups = sizes_ref.shape[0]
    tile, column_block = div_mod(pl.program_id(0), cdiv(width, tiling.width))
    groups, sizes = _load_sizes(sizes_ref)
    sizes = jnp.where(groups == num_groups, num_rows - sizes.sum(), sizes)  # Those that give 0.
    tiles, _ = div_mod(sizes + tiling.rows - 1, tiling.rows)
    earlier = jnp.cumsum(tiles) <= tile
    group = earlier.astype(jnp.int32).sum()

    @pl.when(group <= num_groups)
    def multiply() -> None:
        within = (tile - jnp.where(earlier, tiles, 0).sum()) * tiling.rows + jnp.arange(tiling.rows)
        real = (within < jnp.where(groups == group, sizes, 0).sum())[:, None]
        rows = jnp.where(earlier, sizes, 0).sum() + within
        columns = column_block * tiling.width + jnp.arange(tiling.width)
        in_width = below(columns, width, tiling.width)
        own = Tile(tiling, group, rows, real, columns, in_width, group < num_groups)
        y = _product(transposed, width, own, x_ref, kernels_ref)
        store(y_ref, rows, columns, y, real, in_width)


def _product(transposed: bool, width: int, tile: Tile, x_ref: Any, kernels_ref: Any) -> Array:
    depth = x_ref.shape[1]
    step_size = tile.tiling.depth

    def add(step: Array, y: Array) -> Array:
        inner = step * step_size + jnp.arange(step_size)
        in_depth = below(inner, depth, step_size)
        x = load(x_ref, tile.rows, inner, tile.real, in_depth)
        if transposed:
            rows = tile.group * width + tile.columns
            kernel = load(kernels_ref, rows, inner, down(tile.in_width), in_depth)
            return y + dot(x, kernel, (1, 1))
        rows = tile.group * depth + inner
        kernel = load(kernels_ref, rows, tile.columns, down(in_depth), tile.in_width)
        return y + dot(x, kernel)

    zeros = jnp.zeros((tile.tiling.rows, tile.tiling.width), jnp.float32)
    steps = tile.has_group.astype(jnp.int32) * cdiv(depth, step_size)
    result: Array = jax.lax.fori_loop(0, steps, add, zeros)
    return result


def _kernels_gradient(gpu: Gpu, x: Array, dy: Array, group_sizes: Array, dtype: jnp.dtype) -> Array:
    groups = len(group_sizes)
    depth = x.shape[1]
    width = dy.shape[1]
    side = 128 if x.dtype.itemsize == 2 else 64
    tiling = Tiling(32, min(side, tile_size(depth)), min(side, tile_size(width)), warps=8, stages=3)
    gradient = launch(
        gpu,
        functools.partial(_gradient_tile, tiling),
        jax.ShapeDtypeStruct((groups * depth, width), dtype),
        groups * cdiv(depth, tiling.depth) * cdiv(width, tiling.width),
        warps=tiling.warps,
        stages=tiling.stages,
    )
    return gradient(x, dy, group_sizes).reshape(groups, depth, width)


def _gradient_tile(tiling: Tiling, x_ref: Any, dy_ref: Any, sizes_ref: Any, out_ref: Any) -> None:
    depth = x_ref.shape[1]
    width = dy_ref.shape[1]
    rest, column_block = div_mod(pl.program_id(0), cdiv(width, tiling.width))
    group, depth_block = div_mod(rest, cdiv(depth, tiling.depth))
    groups, sizes = _load_sizes(sizes_ref)
    first_row = jnp.where(groups < group, sizes, 0).sum()
    size = sizes_ref[group]
    inner = depth_block * tiling.depth + jnp.arange(tiling.depth)
    columns = column_block * tiling.width + jnp.arange(tiling.width)
    in_depth = below(inner, depth, tiling.depth)
    in_width = below(columns, width, tiling.width)

    def accumulate(step: Array, total: Array) -> Array:
        within = step * tiling.rows + jnp.arange(tiling.rows)
        real = (within < size)[:, None]
        x = load(x_ref, first_row + within, inner, real, in_depth)
        dy = load(dy_ref, first_row + within, columns, real, in_width)
        return total + dot(x, dy, (0, 0))

    zeros = jnp.zeros((tiling.depth, tiling.width), jnp.float32)
    total = jax.lax.fori_loop(0, cdiv(size, tiling.rows), accumulate, zeros)
    store(out_ref, group * depth + inner, columns, total, down(in_depth), in_width)
