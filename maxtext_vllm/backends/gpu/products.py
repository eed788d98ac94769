"""Chooses tiles for the product kernel, and launches it for matrices and for groups of rows."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from maxtext_vllm.backends.gpu import terms
from maxtext_vllm.backends.gpu.device import Gpu, Launch, tile_size
from maxtext_vllm.backends.gpu.kernels import codes
from maxtext_vllm.backends.gpu.kernels.codes import TiledMatrix
from maxtext_vllm.backends.gpu.kernels.product import (
    Finish,
    Gradient,
    Product,
    Rows,
    Weights,
    kernels_gradient,
    product,
)
from maxtext_vllm.backends.gpu.kernels.rounding import rounded_input
from maxtext_vllm.model.architecture import Activation, ClampedSwiglu
from maxtext_vllm.quant.base import ServingMatrix
from maxtext_vllm.quant.unquantized import UnquantizedLinearMethod
from maxtext_vllm.utils.integers import cdiv, next_power_of_2

type Matrices = Float[Array, "*groups depth width"] | TiledMatrix

_LEAST_ROWS = 8
_SHORT_TILE = 32  # Up to so many rows, a product waits for its weights.
_LEAST_STEPS = 2  # In a split.
_MOST_SPLITS = 8
_BAND = 8
_NO_FINISH = Finish()


def matrices_of(weight: Any) -> Matrices | None:
    """Returns a weight's arrays, if it is served as one matrix that the kernel reads."""
    if not isinstance(weight, ServingMatrix):
        return None
    floats = isinstance(weight.method, UnquantizedLinearMethod)
    return weight.arrays if floats or isinstance(weight.arrays, TiledMatrix) else None


def matmul(
    gpu: Gpu,
    x: Float[Array, "rows depth"],
    matrix: Matrices,
    dtype: jnp.dtype,
    activation: Activation | None = None,
) -> Float[Array, "rows width"]:
    """Multiplies by one matrix. With an `activation`, that is a gate and its partner."""
    return terms.summed(split_matmul(gpu, x, matrix, dtype, activation), dtype)


def split_matmul(
    gpu: Gpu, x: Array, matrix: Matrices, dtype: jnp.dtype, activation: Activation | None = None
) -> terms.Terms:
    tiled, launch = _tiling(gpu, x.dtype, matrix, len(x), activation)
    count = 1 if activation else splits(gpu, x, matrix)
    tiled = dataclasses.replace(tiled, splits=count, band=_BAND)
    launch = launch._replace(programs=cdiv(len(x), tiled.tile_rows) * _blocks(tiled) * count)
    return _run(gpu, tiled, launch, x, matrix, Rows(len(x)), dtype if count == 1 else jnp.float32)


def splits(gpu: Gpu, x: Array, matrix: Matrices) -> int:
    """Returns into how many parts a product's depth must be cut, to occupy the GPU."""
    tiled, _ = _tiling(gpu, x.dtype, matrix, len(x))
    programs = cdiv(len(x), tiled.tile_rows) * _blocks(tiled)
    decodes = tiled.decoders and tiled.tile_rows <= _SHORT_TILE  # Then two programs take turns.
    room = (2 if decodes else 1) * gpu.multiprocessors
    steps = cdiv(tiled.depth, tiled.step)
    most = max(min(room // programs, steps // _LEAST_STEPS, _MOST_SPLITS), 1)
    return cdiv(steps, cdiv(steps, most))


def _blocks(tiled: Product) -> int:
    return cdiv(tiled.width, tiled.tile_columns // tiled.sides)


def by_group(
    gpu: Gpu,
    x: Array,
    matrices: Matrices,
    rows: Rows,
    finish: Finish = _NO_FINISH,
    activation: Activation | None = None,
    **options: Any,
) -> Float[Array, "rows width"]:
    """Multiplies each row by its group's matrix. `options` are fields of `Product`.

    With an `activation`, the matrices hold a gate and its partner side by side.
    """
    groups = matrices.shape[0]
    top_k = options.get("top_k", 1)
    usual = cdiv(rows.count, groups) if rows.experts is None else rows.count // top_k
    if rows.experts is None and usual > _LEAST_ROWS // 2:
        usual *= 2  # Groups are uneven, and a second tile would read the weights again.
    transposed = options.get("transposed", False)
    tiled, launch = _tiling(gpu, x.dtype, matrices, usual, activation, transposed)
    tiled = dataclasses.replace(tiled, padded_top_k=next_power_of_2(top_k), **options)
    blocks = _blocks(tiled)
    if rows.experts is None:
        tiled = dataclasses.replace(tiled, short_rows=_SHORT_TILE * (tiled.tile_rows == 128))
        programs = min(rows.count // tiled.tile_rows + groups + 1, rows.count) * blocks
    else:
        programs = min(rows.count * blocks, 4 * gpu.multiprocessors)
    launch = launch._replace(programs=programs)
    return _run(gpu, tiled, launch, x, matrices, rows, x.dtype, finish)[:, 0]


def _tiling(
    gpu: Gpu,
    dtype: jnp.dtype,
    matrices: Matrices,
    rows: int,
    activation: Activation | None = None,
    transposed: bool = False,
) -> tuple[Product, Launch]:
    """Returns the tiles for a product in which each matrix usually meets so many rows."""
    *groups, depth, width = matrices.shape
    if transposed:
        depth, width = width, depth
    coded = isinstance(matrices, TiledMatrix)
    tile_rows = min(max(next_power_of_2(rows), _LEAST_ROWS), 128)
    grouped_scales = isinstance(matrices, TiledMatrix) and not matrices.has_column_scales
    in_fp8 = isinstance(matrices, TiledMatrix) and matrices.code == "fp8" and matrices.input_block
    is_hopper = gpu.compute_capability == (9, 0)
    if grouped_scales and gpu.compute_capability >= (10, 0):
        tile_rows = min(tile_rows, 64)  # Each slice's weights and sums take tensor memory.
    if dtype.itemsize > 2:  # float32 does not use the tensor cores.
        tile_rows = min(tile_rows, _SHORT_TILE)
        columns, step, launch = 32, 32, Launch(0, warps=4, stages=2)
    elif tile_rows <= _SHORT_TILE:
        # Wide tiles read longer runs of memory, but a small matrix would have too few of them.
        is_small = not (coded or groups) and width <= 1024
        columns = (64 if activation else 32) if is_small else 128
        step = 128 if is_small else 64
        launch = Launch(0, 4, 4 if coded else 6, 168 if tile_rows <= 16 else None)
    elif in_fp8 and grouped_scales and not groups and tile_rows == 128 and is_hopper:
        # On an H100 these tiles take two thirds of the time of those with 128 rows.
        tile_rows, columns, step, launch = 64, 128, 64, Launch(0, warps=4, stages=4)
    elif tile_rows == 64:
        columns, step, launch = 128, 64, Launch(0, warps=8 if coded else 4, stages=4)
    else:
        roomy = not coded and gpu.shared_memory >= 200 * 1024
        columns, step, launch = 256 if roomy else 128, 64, Launch(0, warps=8, stages=4)
    count = math.prod(groups)
    columns = min(columns, 2 * tile_size(width // 2 + width % 2))
    step = min(step, tile_size(depth))
    tiled = Product(count, next_power_of_2(count + 1), depth, width, tile_rows, columns, step)
    if isinstance(matrices, TiledMatrix):
        tiled = _with_codes(tiled, matrices, dtype)
    if isinstance(activation, ClampedSwiglu):
        tiled = dataclasses.replace(tiled, **dataclasses.asdict(activation))
    if activation:
        name = activation if isinstance(activation, str) else "clamped"
        tiled = dataclasses.replace(tiled, sides=2, activation=name, width=width // 2)
    return tiled, launch


def _with_codes(tiled: Product, matrix: TiledMatrix, dtype: jnp.dtype) -> Product:
    scale_rows = matrix.scales.shape[-2]
    group = tiled.depth // scale_rows
    span = codes.STEP if scale_rows == 1 else math.gcd(group, codes.STEP)
    # Hopper's tensor cores keep 14 bits of an FP8 sum, so there each step has its own.
    in_fp8 = matrix.input_block and matrix.code == "fp8"
    if scale_rows == 1 and matrix.zeros is None and not in_fp8:
        span *= 2  # Any span past a step is the whole depth.
    decoders = ""
    parts = codes.parts_of(matrix.code, matrix.input_block)
    if not matrix.input_block:
        decoders = codes.decoders(matrix.code, dtype)
        # Scaling the sums costs in proportion to the rows, and scaling the weights does not.
        too_short = span < codes.STEP // parts or 2 * span < tiled.tile_rows
        if matrix.row_groups is not None or (scale_rows > 1 and too_short):
            span = 0
    return dataclasses.replace(
        tiled,
        tile_rows=max(tiled.tile_rows, 16 if in_fp8 else 0),  # Or Triton multiplies float16s.
        step=codes.STEP,
        code=matrix.code,
        parts=parts,
        decoders=decoders,
        scale_rows=scale_rows,
        span=span,
        zeros_last=matrix.zeros is not None and span > 0 and tiled.tile_rows <= _SHORT_TILE,
        input_blocks=scale_rows if matrix.input_block else 1,
    )


def _run(
    gpu: Gpu,
    tiled: Product,
    launch: Launch,
    x: Array,
    matrices: Matrices,
    rows: Rows,
    dtype: Any,
    finish: Finish = _NO_FINISH,
) -> Float[Array, "rows splits width"]:
    x_scales = None
    if isinstance(matrices, TiledMatrix):
        weights = Weights(matrices.codes, matrices.scales, matrices.zeros, matrices.row_groups)
        if matrices.input_block:
            x, x_scales = rounded_input(gpu, x, matrices.code, tiled.depth // tiled.input_blocks)
    else:
        weights = Weights(matrices.astype(x.dtype))
    result = jax.ShapeDtypeStruct((rows.count, tiled.splits, tiled.width), dtype)
    inputs = x, x_scales, weights, rows, finish
    y: Array = gpu.run(product, tiled, launch, inputs, results=(result,))[0]
    return y


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def grouped_matmul(
    gpu: Gpu,
    x: Float[Array, "rows depth"],
    kernels: Float[Array, "groups depth width"],
    group_sizes: Int[Array, " groups"],
) -> Float[Array, "rows width"]:
    """Multiplies the first `group_sizes[0]` rows by `kernels[0]`, and so on. Later rows give 0."""
    return by_group(gpu, x, kernels, Rows(len(x), group_sizes))


def _forward(gpu: Gpu, *operands: Array) -> tuple[Array, tuple[Array, ...]]:
    return grouped_matmul(gpu, *operands), operands


def _backward(gpu: Gpu, operands: tuple[Array, ...], dy: Array) -> tuple[Array, Array, None]:
    x, kernels, sizes = operands
    groups, depth, width = kernels.shape
    dx = by_group(gpu, dy, kernels, Rows(len(x), sizes), transposed=True)
    side, rows = (128, 64) if x.dtype.itemsize == 2 else (64, 32)
    tile = min(side, tile_size(depth)), min(side, tile_size(width))
    tiled = Gradient(next_power_of_2(groups), depth, width, rows, *tile)
    launch = Launch(groups * cdiv(depth, tile[0]) * cdiv(width, tile[1]), warps=8, stages=3)
    (gradient,) = gpu.run(kernels_gradient, tiled, launch, (x, dy, sizes), results=(kernels,))
    return dx, gradient, None


grouped_matmul.defvjp(_forward, _backward)
