"""Attention over whole sequences: differentiable, and the reference for the paged kernels."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from maxtext_vllm.architecture import AttentionConfig
from maxtext_vllm.kernels.products import einsum

MASKED = -1e30  # Finite, so that a row with nothing to see gives no NaN.


def scale_scores(config: AttentionConfig, scores: Array) -> Array:
    scores *= config.query_scale
    return config.soft_cap * jnp.tanh(scores / config.soft_cap) if config.soft_cap else scores


def dense_attention(
    config: AttentionConfig,
    q: Float[Array, "batch length heads dim"],
    k: Float[Array, "batch length kv_heads dim"],
    v: Float[Array, "batch length kv_heads value_dim"],
    sinks: Float[Array, " heads"] | None,
    positions: Int[Array, "batch length"],
    visible: Bool[Array, "#batch length length"],
) -> Float[Array, "batch length heads value_dim"]:
    batch, length, heads, dim = q.shape
    grouped = q.reshape(batch, length, k.shape[2], -1, dim)
    scores = scale_scores(config, einsum("bqkgd,bskd->bkgqs", grouped, k))
    if config.window:
        visible &= positions[:, :, None] - positions[:, None, :] < config.window
    scores = jnp.where(visible[:, None, None], scores, MASKED)
    if sinks is not None:
        column = jnp.broadcast_to(sinks.reshape(k.shape[2], -1, 1, 1), (*scores.shape[:-1], 1))
        scores = jnp.concatenate([scores, column.astype(jnp.float32)], axis=-1)
    shares = jax.nn.softmax(scores)[..., :length].astype(q.dtype)
    return einsum("bkgqs,bskd->bqkgd", shares, v).reshape(batch, length, heads, -1).astype(q.dtype)
