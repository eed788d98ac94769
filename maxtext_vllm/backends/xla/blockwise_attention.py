"""Attention over whole sequences, a block of queries at a time, for what no flash kernel serves."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from maxtext_vllm.backends.xla.dense_attention import MASKED, scale_scores
from maxtext_vllm.backends.xla.matmul import einsum
from maxtext_vllm.model.architecture import AttentionConfig
from maxtext_vllm.model.batch import DenseBatch

_BLOCK = 256


def blockwise_attention(
    config: AttentionConfig,
    q: Float[Array, "batch length heads dim"],
    k: Float[Array, "batch length kv_heads dim"],
    v: Float[Array, "batch length kv_heads value_dim"],
    sinks: Float[Array, " heads"] | None,
    batch: DenseBatch,
) -> Float[Array, "batch length heads value_dim"]:
    """Computes `dense_attention` in memory that is linear in the length, for the gradient too."""
    rows, length, heads, dim = q.shape
    kv_heads = k.shape[2]
    block = min(_BLOCK, length)
    # Their gradients are summed over the blocks, in the type that they have here.
    keys = k.astype(jnp.float32)
    values = v.astype(jnp.float32)

    @jax.checkpoint
    def attend(inputs: tuple[Array, Array]) -> Array:
        queries, indices = inputs
        scores = scale_scores(config, einsum("bqkgd,bskd->bkgqs", queries, keys))
        scores = jnp.where(visible_to(batch, config.window, indices)[:, None, None], scores, MASKED)
        peak = scores.max(axis=-1, keepdims=True)
        if sinks is not None:
            sink = sinks.astype(jnp.float32).reshape(kv_heads, -1, 1, 1)
            peak = jnp.maximum(peak, sink)
        peak = jax.lax.stop_gradient(peak)
        weights = jnp.exp(scores - peak)
        total = weights.sum(axis=-1, keepdims=True)
        if sinks is not None:
            total += jnp.exp(sink - peak)
        weights = (weights / total).astype(q.dtype)
        return einsum("bkgqs,bskd->bqkgd", weights, values).astype(q.dtype)

    padding = -length % block
    queries = jnp.pad(q, ((0, 0), (0, padding), (0, 0), (0, 0)))
    queries = queries.reshape(rows, -1, block, kv_heads, heads // kv_heads, dim).swapaxes(0, 1)
    indices = jnp.pad(jnp.arange(length), (0, padding)).reshape(-1, block)
    out = jax.lax.map(attend, (queries, indices))
    return out.swapaxes(0, 1).reshape(rows, length + padding, heads, -1)[:, :length]


def visible_to(batch: DenseBatch, window: int | None, queries: Int[Array, " block"]) -> Array:
    """Returns the rows of `visible_keys` for these queries."""
    last = queries[None] if batch.last_visible is None else batch.last_visible[:, queries]
    visible = last[..., None] >= jnp.arange(batch.positions.shape[1])
    if batch.segment_ids is not None:
        visible &= batch.segment_ids[:, queries, None] == batch.segment_ids[:, None]
    if batch.mask is not None:
        visible &= batch.mask[:, queries]
    if batch.trees is not None:
        visible &= queries[:, None] < batch.trees.ends[:, None]
    if window:
        visible &= batch.positions[:, queries, None] - batch.positions[:, None] < window
    return visible
