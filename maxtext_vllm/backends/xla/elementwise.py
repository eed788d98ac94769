"""Normalization and gated activations, in float32. XLA fuses them with their neighbours."""

import functools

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


def layer_norm(
    config: Norm, x: Float[Array, "... size"], scale: Array, bias: Array
) -> Float[Array, "... size"]:
    wide = x.astype(jnp.float32)
    centered = wide - wide.mean(axis=-1, keepdims=True)
    return (normalized(centered, config.epsilon) * scale + bias).astype(x.dtype)


def activated(activation: Activation, x: Array) -> Array:
    """Returns the activation of `x`, in float32."""
    x = x.astype(jnp.float32)
    match activation:
        case "silu":
            return jax.nn.silu(x)
        case "gelu" | "gelu_tanh":
            return jax.nn.gelu(x, approximate=activation == "gelu_tanh")
        case "relu":
            return jax.nn.relu(x)
        case ClampedSwiglu(alpha, limit):
            x = jnp.minimum(x, limit)
            return x * jax.nn.sigmoid(alpha * x)


def gated(activation: Activation, gate: Array, up: Array) -> Array:
    """Returns the activation of `gate` multiplied by `up`, in float32."""
    up = up.astype(jnp.float32)
    if isinstance(activation, ClampedSwiglu):
        up = jnp.clip(up, -activation.limit, activation.limit) + activation.shift
    return activated(activation, gate) * up


def sum_of_terms(x: Float[Array, "rows terms width"], dtype: jnp.dtype) -> Array:
    """Adds term by term, which XLA fuses into what follows. A reduction would be a launch."""
    return functools.reduce(jnp.add, jnp.unstack(x.astype(jnp.float32), axis=1)).astype(dtype)
