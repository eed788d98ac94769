"""Rotary position embedding. Angles are float32 whatever the activations are."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from maxtext_vllm.model.architecture import Llama3Scaling, LongRopeScaling, Rope, YarnScaling


def frequencies(rope: Rope, dim: int) -> np.ndarray:
    """Returns each pair's radians per position. Long-context scalings slow the low frequencies."""
    if rope.axes > 1:
        return np.tile(frequencies(dataclasses.replace(rope, axes=1), dim // rope.axes), rope.axes)
    plain = rope.theta ** (-np.arange(0, dim, 2) / dim) / rope.linear_factor
    plain[int(rope.turning * dim // 2) :] = 0
    match scaling := rope.scaling:
        case None:
            return plain.astype(np.float32)
        case LongRopeScaling():
            return np.asarray(plain / scaling.factors, np.float32)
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
    x: Float[Array, "*tokens heads dim"],
    positions: Int[Array, "*tokens"],
    rope: Rope,
    by_pair: Int[Array, "*tokens pairs"] | None = None,
) -> Float[Array, "*tokens heads dim"]:
    """Applies RoPE. `by_pair` has a position for each pair of columns, in place of `positions`."""
    width = int(x.shape[-1] * rope.fraction)
    if not width:
        return x
    angles = cos_and_sin(positions, rope, width, by_pair)
    if rope.trailing:
        return jnp.concatenate([x[..., :-width], _turned(x[..., -width:], *angles, rope)], axis=-1)
    turned = _turned(x[..., :width], *angles, rope)
    return turned if width == x.shape[-1] else jnp.concatenate([turned, x[..., width:]], axis=-1)


def cos_and_sin(
    positions: Int[Array, "*tokens"],
    rope: Rope,
    dim: int,
    by_pair: Int[Array, "*tokens pairs"] | None = None,
) -> tuple[Array, Array]:
    """Returns `[*tokens, dim / 2]` of each, times the scaling's amplitude."""
    each = positions[..., None] if by_pair is None else by_pair
    angles = each.astype(jnp.float32) * frequencies(rope, dim)
    return jnp.cos(angles) * amplitude(rope), jnp.sin(angles) * amplitude(rope)


def amplitude(rope: Rope) -> float:
    scaling = rope.scaling
    return scaling.amplitude if isinstance(scaling, YarnScaling | LongRopeScaling) else 1.0


def _turned(x: Array, cos: Array, sin: Array, rope: Rope) -> Array:
    runs, cos, sin = x, cos[..., None, :], sin[..., None, :]
    if rope.axes_apart:
        runs, cos, sin = (each.reshape(*each.shape[:-1], rope.axes, -1) for each in (x, cos, sin))
    a, b = (runs[..., 0::2], runs[..., 1::2]) if rope.interleaved else jnp.split(runs, 2, axis=-1)
    pairs = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis=-1 if rope.interleaved else -2)
    return pairs.reshape(x.shape).astype(x.dtype)
