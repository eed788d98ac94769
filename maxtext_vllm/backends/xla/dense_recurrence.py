"""The gated delta rule over whole sequences, a chunk at a time. It is differentiable."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from maxtext_vllm.backends.recurrence import (
    DeltaInputs,
    DeltaTokens,
    DeltaWeights,
    delta_tokens,
    one_chunk,
)
from maxtext_vllm.backends.xla.dense_attention import visible_keys
from maxtext_vllm.model.architecture import DeltaNetConfig
from maxtext_vllm.model.batch import DenseBatch
from maxtext_vllm.utils.integers import next_power_of_2

CHUNK = 64


def _dot(a: Array, b: Array, axes: tuple[int, int]) -> Array:
    return jnp.tensordot(a, b, ([axes[0]], [axes[1]]), precision="highest")


def by_value_head(config: DeltaNetConfig, tokens: DeltaTokens) -> DeltaTokens:
    q, k = (jnp.repeat(x, config.group, axis=-2) for x in tokens[:2])
    return tokens._replace(q=q, k=k)


def chunk_of_every_head(
    config: DeltaNetConfig, states: Array, tokens: DeltaTokens, resets: Array | None = None
) -> tuple[Array, Array]:
    step = functools.partial(one_chunk, dot=_dot, resets=resets)
    return jax.vmap(step, in_axes=(0, 1), out_axes=(0, 1))(states, by_value_head(config, tokens))


def dense_recurrence(
    config: DeltaNetConfig, inputs: DeltaInputs, weights: DeltaWeights, batch: DenseBatch
) -> Float[Array, "batch length value_heads value_dim"]:
    """Runs the gated delta rule over whole sequences.

    A state cannot forget one token, so any mask but segments and padding gives NaN.
    """
    row = jax.vmap(functools.partial(_row, config, weights))
    shape = inputs.qkv.shape[:2]
    if batch.segment_ids is None and batch.mask is None:
        return row(inputs, jnp.zeros(shape, jnp.int32))
    segment_ids, exact = (batch.segment_ids, True) if batch.mask is None else _segments_of(batch)
    segment_ids = jnp.broadcast_to(jnp.asarray(segment_ids), shape)
    # A stable sort makes each segment contiguous, and keeps its tokens in order.
    order = jnp.argsort(segment_ids, axis=1, stable=True)
    permute = jax.vmap(lambda x, indices: x[indices])
    output = row(*jax.tree.map(lambda x: permute(x, order), (inputs, segment_ids)))
    return jnp.where(exact, permute(output, jnp.argsort(order, axis=1)), jnp.nan)


def _segments_of(
    batch: DenseBatch,
) -> tuple[Int[Array, "batch length"], Bool[Array, "batch 1 1 1"]]:
    """Returns segment ids for the batch's mask, and whether they describe each row's exactly.

    A token's id is the first key that it sees, or -1 for padding.
    """
    visible = visible_keys(batch, None)
    real = jnp.diagonal(visible, axis1=1, axis2=2)
    segment_ids = jnp.where(real, visible.argmax(axis=2), -1)
    implied = visible_keys(DenseBatch(batch.positions, segment_ids), None)
    agrees = (visible == implied) | ~real[:, :, None]
    return segment_ids, agrees.all(axis=(1, 2))[:, None, None, None]


def _row(
    config: DeltaNetConfig,
    weights: DeltaWeights,
    inputs: DeltaInputs,
    segment_ids: Int[Array, " length"],
) -> Float[Array, "length value_heads value_dim"]:
    length = len(segment_ids)
    indices = jnp.arange(length)
    starts = segment_ids != jnp.roll(segment_ids, 1)
    offsets = indices - jax.lax.cummax(jnp.where(starts, indices, 0))
    history = [
        jnp.where(offsets[:, None] >= age, jnp.roll(inputs.qkv, age, axis=0), 0)
        for age in range(config.conv_width - 1, 0, -1)
    ]
    size = min(CHUNK, next_power_of_2(length))

    def in_chunks(x: Array) -> Array:
        padding = [(0, -length % size)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(-1, size, *x.shape[1:])

    @jax.checkpoint  # The backward pass keeps only one state for each chunk.
    def step(states: Array, chunk: tuple[DeltaTokens, Array]) -> tuple[Array, Array]:
        tokens, starts = chunk
        return chunk_of_every_head(config, states, tokens, jnp.cumsum(starts))

    chunks = jax.tree.map(in_chunks, (delta_tokens(config, history, inputs, weights), starts))
    states = jnp.zeros((config.value_heads, config.key_dim, config.value_dim), jnp.float32)
    _, output = jax.lax.scan(step, states, chunks)
    return output.reshape(-1, *output.shape[2:])[:length]
