"""Products with quantized matrices, which are decoded in registers, as a Pallas kernel."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from maxtext_vllm.backends.gpu.grouped_matmul import Tile, Tiling, launch_tiles, tiling_for
from maxtext_vllm.backends.gpu.kernel_tools import Gpu, below, div_mod, dot, down, load
from maxtext_vllm.quant.coded import bits_of
from maxtext_vllm.quant.scaled import ScaledMatrix, numbers
from maxtext_vllm.utils.integers import cdiv

_LEAST_STEP = 32  # With fewer rows to a scale, each row loads its own.
_NARROW = 32


def scaled_matmul(
    gpu: Gpu,
    x: Float[Array, "rows depth"],
    matrices: ScaledMatrix,
    group_sizes: Int[Array, " groups"],
    dtype: jnp.dtype,
) -> Float[Array, "rows width"]:
    """Multiplies each group of rows by its own quantized matrix, as `grouped_matmul` does."""
    tiling = _tiling(gpu, x, matrices)
    product = functools.partial(_product, matrices.scales.shape[1])
    flat = jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), matrices)
    result = jax.ShapeDtypeStruct((len(x), matrices.shape[-1]), dtype)
    return launch_tiles(gpu, tiling, product, x, flat, group_sizes, result)


def _tiling(gpu: Gpu, x: Array, matrices: ScaledMatrix) -> Tiling:
    groups, depth, width = matrices.shape
    stored_rows = matrices.codes.shape[1]
    tiling = tiling_for(gpu, len(x), (groups, stored_rows, width), x.dtype)
    tiling = tiling._replace(width=min(tiling.width, 128))  # Decoding takes registers.
    programs = max(cdiv(len(x), tiling.rows), min(groups, len(x))) * cdiv(width, tiling.width)
    if programs < gpu.multiprocessors:
        tiling = tiling._replace(width=min(tiling.width, _NARROW), warps=4)
    step = math.gcd(tiling.depth, stored_rows, depth // matrices.scales.shape[1])
    step = max(step, min(tiling.depth, _LEAST_STEP))
    tiling = tiling._replace(depth=step)
    return tiling._replace(stages=_stages_that_fit(gpu, tiling, x, matrices))


def _has_one_scale(matrices: ScaledMatrix, depth: int, group_size: int, step: int) -> bool:
    """Returns whether the rows of each step share their scales."""
    stored_rows = depth * bits_of(matrices.code) // 8
    return matrices.row_groups is None and math.gcd(group_size, stored_rows) % step == 0


def _stages_that_fit(gpu: Gpu, tiling: Tiling, x: Array, matrices: ScaledMatrix) -> int:
    """Returns how many of the tiling's pipeline stages fit in shared memory, and at least 1.

    Each stage holds one step's loads there, beside one step's decoded tiles.
    """
    depth = x.shape[1]
    one_scale = _has_one_scale(matrices, depth, depth // matrices.scales.shape[1], tiling.depth)
    scale_rows = 1 if one_scale else tiling.depth
    scale_bytes = sum(a.dtype.itemsize for a in (matrices.scales, matrices.zeros) if a is not None)
    halves = 8 // bits_of(matrices.code)
    codes = tiling.depth * tiling.width
    inputs = halves * tiling.rows * tiling.depth * x.dtype.itemsize
    scales = halves * scale_rows * tiling.width * scale_bytes
    decoded = halves * codes * x.dtype.itemsize
    fitting = (gpu.shared_memory - decoded) // (codes + inputs + scales)
    return max(1, min(tiling.stages, fitting))


def _product(scale_rows: int, tile: Tile, x_ref: Any, refs: ScaledMatrix) -> Array:
    depth = x_ref.shape[1]
    stored_rows = depth * bits_of(refs.code) // 8
    step_size = tile.tiling.depth
    group_size = depth // scale_rows
    one_scale = _has_one_scale(refs, depth, group_size, step_size)

    def scale_rows_of(inner: Array, first: Array, in_depth: Array | None) -> Array:
        if one_scale:
            groups = div_mod(first, group_size)[0] + jnp.arange(1)
        elif refs.row_groups is None:
            groups = div_mod(inner, group_size)[0]
        else:
            rows = tile.group * depth + inner
            groups = load(refs.row_groups, rows, jnp.arange(1), down(in_depth)).sum(axis=1)
        return tile.group * scale_rows + groups

    def add(step: Array, y: Array) -> Array:
        inner = step * step_size + jnp.arange(step_size)
        in_depth = below(inner, stored_rows, step_size)
        masks = down(in_depth), tile.in_width
        stored = load(refs.codes, tile.group * stored_rows + inner, tile.columns, *masks)
        halves = [stored] if stored_rows == depth else [stored & 15, stored >> 4]
        for half, codes in enumerate(halves):
            start = half * stored_rows
            x = load(x_ref, tile.rows, start + inner, tile.real, in_depth)
            rows = scale_rows_of(start + inner, start + step * step_size, in_depth)
            values = numbers(refs.code, codes)
            if refs.zeros is not None:
                values -= load(refs.zeros, rows, tile.columns, *masks).astype(jnp.float32)
            scales = load(refs.scales, rows, tile.columns, *masks).astype(jnp.float32)
            y += dot(x, (values * scales).astype(x.dtype))
        return y

    return tile.total(cdiv(stored_rows, step_size), add)
