"""tokamax's TPU kernels for hyper-connections. Slow to import.

Its public functions take only DeepSeek V4's form, and ask for more VMEM than some chips have. This
module can go when they are exported with the streams end to end.
"""

import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float
from tokamax._src.ops.experimental.tpu.mhc import post_kernel, pre_kernel


def read(
    hidden: Float[Array, "tokens streams*embed"],
    matrix: Float[Array, "logits streams*embed"],
    read_scale: Float[Array, ""],
    bias: Float[Array, " logits"],
    norm_epsilon: float,
    epsilon: float,
) -> tuple[Array, Array, Array]:
    """Returns the products before the norm, the sums of squares, and the streams' weighted sum."""
    scales = jnp.full(3, read_scale)
    return pre_kernel.mhc_pre_mixes_collapse(
        hidden, matrix, scales, bias, norm_epsilon, epsilon, vmem_limit_bytes=_vmem_limit()
    )


def write(hidden: Array, output: Array, weights: Array, mixing: Array) -> Array:
    return post_kernel.mhc_post_2d(output, hidden, weights, mixing, vmem_limit_bytes=_vmem_limit())


def _vmem_limit() -> int:
    return pltpu.get_tpu_info().vmem_capacity_bytes * 3 // 4
