"""Attention over whole sequences: differentiable, and the reference for the paged kernels."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from maxtext_vllm.backends.xla.matmul import einsum
from maxtext_vllm.model.architecture import AttentionConfig
from maxtext_vllm.model.batch import DenseBatch

MASKED = -1e30  # Finite, so that a row with nothing to see gives no NaN.


def scale_scores(config: AttentionConfig, scores: Array) -> Array:
    scores *= config.query_scale
    return config.soft_cap * jnp.tanh(scores / config.soft_cap) if config.soft_cap else scores


def visible_keys(batch: DenseBatch, window: int | None) -> Bool[Array, "#batch length length"]:
    order = jnp.arange(batch.positions.shape[1])
    last = order[None] if batch.last_visible is None else batch.last_visible
    visible = last[..., None] >= order
    if batch.segment_ids is not None:
        visible &= batch.segment_ids[:, :, None] == batch.segment_ids[:, None, :]
    if batch.mask is not None:
        visible &= batch.mask
    if batch.trees is not None:
        visible &= order[:, None] < batch.trees.ends[:, None, :]
    if window:
        visible &= batch.positions[:, :, None] - batch.positions[:, None, :] < window
    return visible


def dense_attention(
    config: AttentionConfig,
    q: Float[Array, "batch length heads dim"],
    k: Float[Array, "batch length kv_heads dim"],
    v: Float[Array, "batch length kv_heads value_dim"],
    sinks: Float[Array, " heads"] | None,
    batch: DenseBatch,
) -> Float[Array, "batch length heads value_dim"]:
    rows, length, heads, dim = q.shape
    grouped = q.reshape(rows, length, k.shape[2], -1, dim)
    scores = scale_scores(config, einsum("bqkgd,bskd->bkgqs", grouped, k))
    scores = jnp.where(visible_keys(batch, config.window)[:, None, None], scores, MASKED)
    if sinks is not None:
        column = jnp.broadcast_to(sinks.reshape(k.shape[2], -1, 1, 1), (*scores.shape[:-1], 1))
        scores = jnp.concatenate([scores, column.astype(jnp.float32)], axis=-1)
    weights = jax.nn.softmax(scores)[..., :length].astype(q.dtype)
    return einsum("bkgqs,bskd->bqkgd", weights, v).reshape(rows, length, heads, -1).astype(q.dtype)
