"""RMS normalisation, computed in float32."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from maxtext_vllm.model.architecture import Norm
from maxtext_vllm.model.layers.parameters import declare


def normalized(x: Float[Array, "... size"], epsilon: float) -> Float[Array, "... size"]:
    """Returns `x` RMS-normalized with no learned scale, in float32."""
    wide = x.astype(jnp.float32)
    return wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + epsilon)


class RMSNorm(nnx.Module):
    def __init__(self, size: int, config: Norm) -> None:
        self.config = config
        self.scale = declare((size,), ("norm",))

    @property
    def gains(self) -> Array:
        return self.scale[...].astype(jnp.float32) + self.config.offset

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        return (normalized(x, self.config.epsilon) * self.gains).astype(x.dtype)
