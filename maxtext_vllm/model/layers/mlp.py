"""The gated feed-forward block."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from maxtext_vllm.model.architecture import Activation, ClampedSwiglu, MlpConfig
from maxtext_vllm.model.layers.context import ForwardContext
from maxtext_vllm.model.layers.linear import Dense, kernels_of, project


def gated(activation: Activation, gate: Array, up: Array) -> Array:
    """Returns the activation of `gate` multiplied by `up`, in float32."""
    gate = gate.astype(jnp.float32)
    up = up.astype(jnp.float32)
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
    matrices = kernels_of("wi_0", "wi_1"), kernels_of("wo")

    def __init__(self, embed_dim: int, config: MlpConfig) -> None:
        self.activation = config.activation
        embed = (embed_dim,)
        width = (config.width,)
        self.wi_0 = Dense(embed, width, ("embed", "mlp"), bias=config.bias)
        self.wi_1 = Dense(embed, width, ("embed", "mlp"), bias=config.bias)
        self.wo = Dense(width, embed, ("mlp", "embed"), bias=config.bias)

    def __call__(
        self, x: Float[Array, "*tokens embed"], context: ForwardContext, *, all_reduce: bool = True
    ) -> Float[Array, "*tokens embed"]:
        gate, up = project(x, (self.wi_0, self.wi_1), context.num_tokens)
        hidden = gated(self.activation, gate, up).astype(x.dtype)
        reduce = context.all_reduce_mlp if all_reduce else None
        return self.wo(hidden, context.num_tokens, all_reduce=reduce)
