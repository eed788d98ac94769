"""RMS and layer normalization, computed in float32."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from maxtext_vllm.backends.xla.elementwise import layer_norm, rms_norm
from maxtext_vllm.model.architecture import Norm
from maxtext_vllm.model.layers.parameters import declare


class RMSNorm(nnx.Module):
    def __init__(self, size: int, config: Norm) -> None:
        self.config = config
        self.scale = declare((size,), ("norm",))

    @property
    def gains(self) -> Array:
        return self.scale[...].astype(jnp.float32) + self.config.offset

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        return rms_norm(self.config, x, self.scale[...])


class LayerNorm(nnx.Module):
    def __init__(self, size: int, config: Norm) -> None:
        self.config = config
        self.scale = declare((size,), ("norm",))
        self.bias = declare((size,), ("norm",))

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        return layer_norm(self.config, x, self.scale[...], self.bias[...])
