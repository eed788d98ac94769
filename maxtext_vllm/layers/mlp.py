"""The gated feed-forward block."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from maxtext_vllm.architecture import Activation, ClampedSwiglu, MlpConfig
from maxtext_vllm.layers.linear import Dense, project
from maxtext_vllm.layers.tokens import Tokens


def gated(activation: Activation, gate: Array, up: Array) -> Array:
    match activation:
        case "silu":
            return jax.nn.silu(gate) * up
        case "gelu" | "gelu_tanh":
            return jax.nn.gelu(gate, approximate=activation == "gelu_tanh") * up
        case "relu":
            return jax.nn.relu(gate) * up
        case ClampedSwiglu(alpha, limit):
            gate = jnp.minimum(gate, limit)
            return gate * jax.nn.sigmoid(alpha * gate) * (jnp.clip(up, -limit, limit) + 1)


class Mlp(nnx.Module):
    def __init__(self, embed_dim: int, config: MlpConfig) -> None:
        self.activation = config.activation
        embed, width = (embed_dim,), (config.width,)
        self.wi_0 = Dense(embed, width, ("embed", "mlp"), bias=config.bias)
        self.wi_1 = Dense(embed, width, ("embed", "mlp"), bias=config.bias)
        self.wo = Dense(width, embed, ("mlp", "embed"), bias=config.bias)

    def __call__(
        self, x: Float[Array, "*tokens embed"], tokens: Tokens
    ) -> Float[Array, "*tokens embed"]:
        gate, up = project(x, (self.wi_0, self.wi_1), tokens.live, in_float32=True)
        return self.wo(gated(self.activation, gate, up).astype(x.dtype), tokens.live)
