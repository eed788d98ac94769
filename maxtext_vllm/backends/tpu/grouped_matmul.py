"""tpu-inference's product for experts, which also scales 8-bit codes. It has no gradient."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int
from tpu_inference.layers.common.fused_moe_gmm import _safe_calculate_tiling, gmm_v2

from maxtext_vllm.quant import eight_bit
from maxtext_vllm.quant.coded import bits_of
from maxtext_vllm.quant.scaled import ScaledMatrix

_LANES = 128


def serves(x: Array, kernels: Array) -> bool:
    """Returns whether the kernel takes these operands. It has only bfloat16's precision."""
    readable = x.dtype == kernels.dtype == jnp.bfloat16
    return readable and _is_aligned(*kernels.shape[-2:])


def serves_scaled(x: Array, matrices: ScaledMatrix) -> bool:
    depth, width = matrices.shape[-2:]
    plain = bits_of(matrices.code) == 8 and matrices.zeros is None and matrices.row_groups is None
    group = depth // matrices.scales.shape[-2]
    return x.dtype == jnp.bfloat16 and plain and _is_aligned(group, width)


def _is_aligned(*sizes: int) -> bool:
    return not any(size % _LANES for size in sizes)


def grouped_matmul(
    x: Float[Array, "rows depth"],
    kernels: Float[Array, "groups depth width"],
    group_sizes: Int[Array, " groups"],
    scales: Array | None = None,
    dtype: jnp.dtype | None = None,
    in_8_bits: bool = False,
) -> Float[Array, "rows width"]:
    """With `in_8_bits`, `x` holds only numbers that the kernels' own type has."""
    y = gmm_v2(  # tpu-inference's wrapper around it would quantize the activations.
        x,
        kernels,
        group_sizes.astype(jnp.int32),
        rhs_scale=None if scales is None else scales[:, :, None],
        tile_info=_safe_calculate_tiling,
        preferred_element_type=dtype,
        acc_dtype=jnp.dtype(jnp.float32),
        maybe_quantize_lhs=in_8_bits,
        lhs_scale=jnp.ones((1, 1), jnp.float32) if in_8_bits else None,
        zero_initialize=False,
    )
    return jnp.where(jnp.arange(len(x))[:, None] < group_sizes.sum(), y, 0)


def scaled_matmul(
    x: Array, matrices: ScaledMatrix, group_sizes: Array, dtype: jnp.dtype | None = None
) -> Array:
    codes = matrices.codes
    if matrices.code == "fp8":
        codes = jax.lax.bitcast_convert_type(codes, jnp.float8_e4m3fn)
    if not matrices.input_block:
        return grouped_matmul(x, codes, group_sizes, matrices.scales, dtype)
    # The kernel's own rounding to int8 cuts toward 0, which doubles the error and biases it.
    rounded, scales = eight_bit.rounded_input(x, matrices.code, x.shape[1])
    whole = eight_bit.numbers(rounded).astype(x.dtype)
    native = matrices.layout.group >= pltpu.get_tpu_info().mxu_column_size  # A shard's may not be.
    y = grouped_matmul(whole, codes, group_sizes, matrices.scales, jnp.dtype(jnp.float32), native)
    real = jnp.arange(len(x))[:, None] < group_sizes.sum()
    return jnp.where(real, y * scales, 0).astype(dtype or x.dtype)
