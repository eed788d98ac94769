"""Rotary position embedding. Angles are float32 whatever the activations are."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from maxtext_vllm.model.architecture import Llama3Scaling, Rope, YarnScaling


def frequencies(rope: Rope, dim: int) -> np.ndarray:
    """Returns each pair's radians per position. Long-context scalings slow the low frequencies."""
    plain = rope.theta ** (-np.arange(0, dim, 2) / dim) / rope.linear_factor
    plain[int(rope.turning * dim // 2) :] = 0
    match scaling := rope.scaling:
        case None:
            return plain.astype(np.float32)
        case Llama3Scaling():
            turns = scaling.original_length * plain / (2 * math.pi)
            slowed = np.interp(turns, (scaling.low_freq_factor, scaling.high_freq_factor), (1, 0))
        case YarnScaling():
            low, high = (
                dim / 2 * math.log(scaling.original_length / (2 * math.pi * turns), rope.theta)
                for turns in (scaling.beta_fast, scaling.beta_slow)
            )
            if scaling.truncate:
                low = math.floor(low)
                high = math.ceil(high)
            low = max(low, 0)
            high = min(high, dim - 1)
            slowed = np.clip((np.arange(dim // 2) - low) / (high - low or 0.001), 0, 1)
    return np.asarray(plain * (1 - slowed) + plain / scaling.factor * slowed, np.float32)


def rotate(
    x: Float[Array, "*tokens heads dim"], positions: Int[Array, "*tokens"], rope: Rope
) -> Float[Array, "*tokens heads dim"]:
    width = int(x.shape[-1] * rope.fraction)
    if width == x.shape[-1]:
        return _rotate_all(x, positions, rope)
    if not width:
        return x
    return jnp.concatenate([_rotate_all(x[..., :width], positions, rope), x[..., width:]], axis=-1)


def cos_and_sin(positions: Int[Array, "*tokens"], rope: Rope, dim: int) -> tuple[Array, Array]:
    """Returns `[*tokens, dim / 2]` of each, times the scaling's amplitude."""
    angles = positions[..., None].astype(jnp.float32) * frequencies(rope, dim)
    return jnp.cos(angles) * amplitude(rope), jnp.sin(angles) * amplitude(rope)


def amplitude(rope: Rope) -> float:
    return rope.scaling.amplitude if isinstance(rope.scaling, YarnScaling) else 1.0


def _rotate_all(x: Array, positions: Array, rope: Rope) -> Array:
    cos, sin = cos_and_sin(positions[..., None], rope, x.shape[-1])
    a, b = (x[..., 0::2], x[..., 1::2]) if rope.interleaved else jnp.split(x, 2, axis=-1)
    pairs = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis=-1 if rope.interleaved else -2)
    return pairs.reshape(x.shape).astype(x.dtype)
