"""Matrix products in plain JAX. All of them accumulate in float32, and by default give that."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from maxtext_vllm.lora.method import LoraStacks
from maxtext_vllm.quant.scaled import ScaledMatrix
from maxtext_vllm.utils.integers import cdiv

type Kernels = Float[Array, "groups depth width"] | ScaledMatrix


def precision(dtype: jnp.dtype) -> jax.lax.Precision | None:
    """Returns full precision for float32, which accelerators would round to 16 or 19 bits."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None


def einsum(spec: str, a: Array, b: Array) -> Array:
    return jnp.einsum(
        spec, a, b.astype(a.dtype), precision=precision(a.dtype), preferred_element_type=jnp.float32
    )


def matmul(x: Array, kernel: Array, axes: int = 1, dtype: DTypeLike = jnp.float32) -> Array:
    """Contracts the last `axes` of `x` with the first of `kernel`, and gives `dtype`."""
    contracted = tuple(range(x.ndim - axes, x.ndim)), tuple(range(axes))
    return jax.lax.dot_general(
        x,
        kernel.astype(x.dtype),
        (contracted, ((), ())),
        precision=precision(x.dtype),
        preferred_element_type=dtype,
    )


def trained_matmul(
    x: Float[Array, "*rows depth"], kernel: Array, dtype: DTypeLike, transposed: bool = False
) -> Array:
    """Multiplies by a `[depth, width]` kernel, or by its transpose, for a faster backward pass.

    JAX's own would transpose the cotangent, and multiply it in float32 whatever `x` is.
    """
    y = _trained(x.reshape(-1, x.shape[-1]), kernel, jnp.dtype(dtype), transposed)
    return y.reshape(*x.shape[:-1], -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _trained(x: Array, kernel: Array, dtype: jnp.dtype, transposed: bool) -> Array:
    return matmul(x, kernel.T if transposed else kernel, dtype=dtype)


def _trained_forward(x: Array, kernel: Array, dtype: jnp.dtype, transposed: bool) -> tuple:
    return matmul(x, kernel.T if transposed else kernel, dtype=dtype), (x, kernel)


def _trained_backward(dtype: jnp.dtype, transposed: bool, operands: tuple, dy: Array) -> tuple:
    x, kernel = operands
    dy = dy.astype(x.dtype)
    dkernel = einsum("ti,tj->ij", *((dy, x) if transposed else (x, dy))).astype(kernel.dtype)
    return matmul(dy, kernel if transposed else kernel.T, dtype=x.dtype), dkernel


_trained.defvjp(_trained_forward, _trained_backward)


@jax.custom_vjp
def merged_matmul(
    x: Float[Array, "rows depth"],
    kernel: Float[Array, "depth width"],
    a: Float[Array, "depth rank"],
    b: Float[Array, "rank width"],
) -> Float[Array, "rows width"]:
    """Multiplies by a frozen kernel plus `a @ b`, in float32. A sum in 16 bits would lose that.

    Adding to the kernel costs less than adding to the product, once there are hundreds of rows.
    """
    return matmul(x, kernel + matmul(a, b))


def _merged_forward(*operands: Array) -> tuple[Array, tuple[Array, ...]]:
    x, kernel, a, b = operands
    return matmul(x, kernel + matmul(a, b)), operands


def _merged_backward(operands: tuple[Array, ...], dy: Array) -> tuple[Array | None, ...]:
    x, kernel, a, b = operands
    # Kept apart and transposed while they are small, or XLA would transpose `x` and `dy`.
    down, up = jax.lax.optimization_barrier((matmul(x, a).T, matmul(dy, b.T).T))
    da = jax.lax.optimization_barrier(matmul(up, x)).T
    return matmul(dy, (kernel + matmul(a, b)).T), None, da, matmul(down, dy)


merged_matmul.defvjp(_merged_forward, _merged_backward)


def lora_matmul(
    x: Float[Array, "rows depth"],
    products: Sequence[Float[Array, "rows width"]],
    stacks: LoraStacks,
    slots: Int[Array, " rows"],
) -> list[Array]:
    """Adds each row's LoRA update to the products.

    Every row meets every slot, in two plain products, and keeps the part for its own.
    """
    adapted = []
    for product, a, b in zip(products, stacks.a, stacks.b, strict=True):
        low_rank = einsum("td,srd->tsr", x, a).astype(x.dtype)
        adapted.append((product + _expanded(low_rank, b, slots)).astype(product.dtype))
    return adapted


def lora_lookup(
    token_ids: Int[Array, " rows"], stacks: LoraStacks, slots: Int[Array, " rows"]
) -> Float[Array, "rows embed"]:
    """Returns each token's LoRA update to its row of the embedding."""
    (a,), (b,), _ = stacks
    return _expanded(jnp.moveaxis(a[..., token_ids], -1, 0), b, slots)


def _expanded(low_rank: Float[Array, "rows slots rank"], b: Array, slots: Array) -> Array:
    own = (slots[:, None] == jnp.arange(len(b)))[..., None]
    return einsum("tsr,srw->tw", jnp.where(own, low_rank, 0), b)


def scaled_matmul(x: Float[Array, "rows depth"], matrix: ScaledMatrix) -> Array:
    if matrix.input_block:
        x = matrix.as_rounded(x)
    if matrix.has_column_scales:
        return matmul(x, matrix.numbers()) * matrix.scales
    return matmul(x, matrix.astype(x.dtype))


def grouped_matmul(
    x: Float[Array, "rows depth"],
    kernels: Kernels,
    group_sizes: Int[Array, " groups"],
) -> Float[Array, "rows width"]:
    """Multiplies the first `group_sizes[0]` rows by `kernels[0]`, and so on. Later rows give 0."""
    if isinstance(kernels, ScaledMatrix) and kernels.input_block:
        x = kernels.as_rounded(x)
    tiled = functools.partial(_tile_by_tile, max_tile=256)
    # `ragged_dot` would need every group's kernel decoded at once, whether it has rows or not.
    coded = isinstance(kernels, ScaledMatrix)
    return jax.lax.platform_dependent(
        x,
        kernels,
        group_sizes,
        cpu=functools.partial(_tile_by_tile, max_tile=64),
        tpu=tiled if coded else _ragged_dot,
        default=tiled,
    )


def _ragged_dot(x: Array, kernels: Kernels, group_sizes: Array) -> Array:
    """Rows past the last group are masked both ways: a TPU may leave their results unwritten."""
    live = jnp.arange(len(x))[:, None] < group_sizes.sum()
    y = jax.lax.ragged_dot(
        jnp.where(live, x, 0),
        kernels.astype(x.dtype),
        group_sizes,
        precision=precision(x.dtype),
        preferred_element_type=jnp.float32,
    )
    return jnp.where(live, y, 0)


def _tile_by_tile(x: Array, kernels: Kernels, group_sizes: Array, max_tile: int) -> Array:
    """Computes the grouped product a tile of rows at a time.

    Off TPU, `ragged_dot` would multiply every row by every group's kernel, under a mask.
    """
    rows = len(x)
    groups = len(group_sizes)
    tile = min(max(cdiv(rows, groups), 2), max_tile)
    index = jnp.arange(rows // tile + min(groups, rows))
    tiles = cdiv(group_sizes, tile)
    row_ends = jnp.cumsum(group_sizes)
    tile_ends = jnp.cumsum(tiles)
    group = jnp.minimum(jnp.searchsorted(tile_ends, index, side="right"), groups - 1)
    first = (row_ends - group_sizes)[group] + (index - (tile_ends - tiles)[group]) * tile
    members = first[:, None] + jnp.arange(tile)
    members = jnp.where(members < row_ends[group, None], members, rows)

    # Rematerialised, or the backward pass would keep a copy of a kernel for every tile.
    @jax.checkpoint
    def multiply(item: tuple[Array, Array]) -> Array:
        owner, ids = item
        return jax.lax.cond(
            ids[0] < rows,
            lambda: matmul(
                x.at[ids].get(mode="fill", fill_value=0), kernels[owner].astype(x.dtype)
            ),
            lambda: jnp.zeros((tile, kernels.shape[-1]), jnp.float32),
        )

    y = jax.lax.map(multiply, (group, members))
    return jnp.zeros((rows, y.shape[-1]), jnp.float32).at[members].add(y, mode="drop")
