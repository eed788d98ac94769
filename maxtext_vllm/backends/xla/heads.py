"""What happens to queries, keys and values between their projection and attention."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from maxtext_vllm.backends.xla.elementwise import normalized, rms_norm
from maxtext_vllm.backends.xla.rope import rotate
from maxtext_vllm.model.architecture import AttentionConfig, Norm


class Heads(NamedTuple):
    """A layer's projections, and the learned scales of their norms, where it has those.

    A query may have more columns after its own, which are left out. A layer that borrows its keys
    and values has none.
    """

    q: Float[Array, "*tokens heads columns"]
    k: Float[Array, "*tokens kv_heads dim"] | None
    v: Float[Array, "*tokens kv_heads dim"] | None
    query_scale: Float[Array, " dim"] | None = None
    key_scale: Float[Array, " dim"] | None = None


def positioned(
    config: AttentionConfig,
    norm: Norm,
    heads: Heads,
    positions: Int[Array, "*tokens"],
    rope_positions: Int[Array, "*tokens pairs"] | None = None,
) -> Heads:
    """Applies the norms and RoPE."""

    def unit(x: Array) -> Array:
        return normalized(x, norm.epsilon).astype(x.dtype)

    def turned(x: Array, scale: Array | None) -> Array:
        normed = x if scale is None else rms_norm(norm, x, scale)
        x = rotate(normed, positions, config.rope, rope_positions)
        return unit(x) if config.unit_qk else x

    q = turned(heads.q[..., : config.head_dim], heads.query_scale)
    if config.temperature:
        q = (q * query_factors(config, positions)[..., None, None]).astype(q.dtype)
    if heads.k is None or heads.v is None:
        return Heads(q, None, None)
    v = unit(heads.v) if config.unit_values else heads.v
    return Heads(q, turned(heads.k, heads.key_scale), v)


def query_factors(config: AttentionConfig, positions: Int[Array, "*tokens"]) -> Array:
    assert config.temperature
    periods = (positions + config.temperature.offset) // config.temperature.period
    return 1 + config.temperature.scale * jnp.log1p(periods)
