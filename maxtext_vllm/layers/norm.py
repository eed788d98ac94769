"""RMS normalisation, computed in float32."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from maxtext_vllm.architecture import Norm
from maxtext_vllm.layers.parameters import declare


class RMSNorm(nnx.Module):
    def __init__(self, size: int, config: Norm) -> None:
        self.config = config
        self.scale = declare((size,), ("norm",))

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.config.epsilon)
        return (wide * (self.scale[...].astype(jnp.float32) + self.config.offset)).astype(x.dtype)
