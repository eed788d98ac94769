"""Normalization and gated activations, in float32. XLA fuses them with their neighbours."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from maxtext_vllm.model.architecture import Activation, ClampedSwiglu, Norm


def normalized(x: Float[Array, "... size"], epsilon: float) -> Float[Array, "... size"]:
    """Returns `x` RMS-normalized with no learned scale, in float32."""
    wide = x.astype(jnp.float32)
    return wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + epsilon)


def rms_norm(
    config: Norm, x: Float[Array, "... size"], scale: Float[Array, " size"]
) -> Float[Array, "... size"]:
    gains = scale.astype(jnp.float32) + config.offset
    return (normalized(x, config.epsilon) * gains).astype(x.dtype)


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
