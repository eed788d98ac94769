"""Matrix products over plain, packed or 8-bit weights. All of them accumulate in float32."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from maxtext_vllm.backends.cpu.matmul import Packed, matmul
from maxtext_vllm.quant.int8 import Quantized


def precision(dtype: jnp.dtype) -> jax.lax.Precision | None:
    """Accelerators would otherwise round float32 operands to 16 or 19 bits."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None


def einsum(spec: str, a: Array, b: Array) -> Array:
    return jnp.einsum(
        spec, a, b.astype(a.dtype), precision=precision(a.dtype), preferred_element_type=jnp.float32
    )


def product(
    x: Array, kernel: Array | Packed | Quantized, axes: int, live: Array | None = None
) -> Array:
    """Contracts the last `axes` of `x` with the first of `kernel`, whose others may be flat."""
    if isinstance(kernel, Packed):
        return packed_products(x, [kernel], axes, live)[0]
    if isinstance(kernel, Quantized):
        return product(x, kernel.values, axes) * kernel.scales[(0,) * axes]
    contracted = tuple(range(x.ndim - axes, x.ndim)), tuple(range(axes))
    return jax.lax.dot_general(
        x,
        kernel.astype(x.dtype),
        (contracted, ((), ())),
        precision=precision(x.dtype),
        preferred_element_type=jnp.float32,
    )


def packed_products(
    x: Array, kernels: Sequence[Packed], axes: int, live: Array | None
) -> list[Array]:
    """`product` with each kernel, fused."""
    rows = x.reshape(-1, math.prod(x.shape[-axes:]))
    sizes = jnp.asarray(len(rows) if live is None else live).reshape(1)
    return [y.reshape(*x.shape[:-axes], -1) for y in matmul(rows, kernels, sizes)]


def grouped_product(
    x: Float[Array, "rows depth"],
    kernels: Float[Array, "groups depth width"] | Packed | Quantized,
    sizes: Int[Array, " groups"],
) -> Float[Array, "rows width"]:
    """The first `sizes[0]` rows times `kernels[0]`, and so on. Rows past the last group give 0."""
    if isinstance(kernels, Packed):
        return matmul(x, [kernels], sizes)[0]
    if isinstance(kernels, Quantized):
        groups = (jnp.arange(len(x))[:, None] >= jnp.cumsum(sizes)[:-1]).sum(axis=1)
        return grouped_product(x, kernels.values, sizes) * kernels.scales[groups, 0]
    cpu, gpu = (functools.partial(_tile_by_tile, most=most) for most in (64, 256))
    return jax.lax.platform_dependent(x, kernels, sizes, cpu=cpu, tpu=_ragged_dot, default=gpu)


def _ragged_dot(x: Array, kernels: Array, sizes: Array) -> Array:
    y = jax.lax.ragged_dot(
        x,
        kernels.astype(x.dtype),
        sizes,
        precision=precision(x.dtype),
        preferred_element_type=jnp.float32,
    )
    return jnp.where(jnp.arange(len(x))[:, None] < sizes.sum(), y, 0)


def _tile_by_tile(x: Array, kernels: Array, sizes: Array, most: int) -> Array:
    """Off TPU, `ragged_dot` multiplies every row by every group's kernel, under a mask."""
    rows, groups = len(x), len(sizes)
    tile = min(max(-(-rows // groups), 2), most)
    count = rows // tile + min(groups, rows)
    tiles = -(-sizes // tile)
    row_ends, tile_ends = jnp.cumsum(sizes), jnp.cumsum(tiles)
    group = jnp.minimum(jnp.searchsorted(tile_ends, jnp.arange(count), side="right"), groups - 1)
    first = (row_ends - sizes)[group] + (jnp.arange(count) - (tile_ends - tiles)[group]) * tile
    members = first[:, None] + jnp.arange(tile)
    members = jnp.where(members < row_ends[group, None], members, rows)

    # Rematerialised, or the backward pass would keep a copy of a kernel for every tile.
    @jax.checkpoint
    def multiply(item: tuple[Array, Array]) -> Array:
        index, ids = item
        return jax.lax.cond(
            ids[0] < rows,
            lambda: einsum("rd,dw->rw", x.at[ids].get(mode="fill", fill_value=0), kernels[index]),
            lambda: jnp.zeros((tile, kernels.shape[-1]), jnp.float32),
        )

    y = jax.lax.map(multiply, (group, members))
    return jnp.zeros((rows, y.shape[-1]), jnp.float32).at[members].add(y, mode="drop")
