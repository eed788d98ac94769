"""The gated delta rule over whole sequences or prefix trees, a chunk at a time. Differentiable.

All that does not depend on the state is computed for every chunk at once. What is left for the scan
is two products a chunk.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jaxtyping import Array, Bool, Float, Int

from maxtext_vllm.backends.recurrence import (
    DeltaInputs,
    DeltaTokens,
    DeltaWeights,
    decayed_products,
    delta_tokens,
    exact_dot,
    unit_lower_inverse,
)
from maxtext_vllm.backends.shards import HeadSplit
from maxtext_vllm.backends.xla.ancestors import ancestors, rows_at
from maxtext_vllm.backends.xla.dense_attention import visible_keys
from maxtext_vllm.backends.xla.matmul import einsum
from maxtext_vllm.model.architecture import DeltaNetConfig
from maxtext_vllm.model.batch import TREE_LEVELS, DenseBatch, PrefixTrees
from maxtext_vllm.utils.integers import next_power_of_2

_CHUNKS_TOGETHER = 4  # Where decays go by row, a chunk's temporaries are `key_dim` times as large.


def chunk_size(config: DeltaNetConfig) -> int:
    return 32 if config.decays_by_row else 64


def by_value_head(config: DeltaNetConfig, tokens: DeltaTokens) -> DeltaTokens:
    q, k = (jnp.repeat(x, config.group, axis=-2) for x in tokens[:2])
    return tokens._replace(q=q, k=k)


def dense_recurrence(
    config: DeltaNetConfig, inputs: DeltaInputs, weights: DeltaWeights, batch: DenseBatch
) -> Float[Array, "batch length value_heads value_dim"]:
    """Runs the gated delta rule over whole sequences.

    A state cannot forget one token, so any mask but segments and padding gives NaN.
    """
    if batch.trees is not None:
        return _over_trees(config, TREE_LEVELS, inputs, weights, batch.trees)
    shape = inputs.qkv.shape[:2]
    if batch.segment_ids is None and batch.mask is None:
        return _over_trees(config, 1, inputs, weights, _chains(jnp.zeros(shape, jnp.int32)))
    segment_ids, exact = (batch.segment_ids, True) if batch.mask is None else _segments_of(batch)
    segment_ids = jnp.broadcast_to(jnp.asarray(segment_ids), shape)
    # A stable sort makes each segment contiguous, and keeps its tokens in order.
    order = jnp.argsort(segment_ids, axis=1, stable=True)
    permute = jax.vmap(lambda x, indices: x[indices])
    inputs, segment_ids = jax.tree.map(lambda x: permute(x, order), (inputs, segment_ids))
    output = _over_trees(config, 1, inputs, weights, _chains(segment_ids))
    return jnp.where(exact, permute(output, jnp.argsort(order, axis=1)), jnp.nan)


def _chains(segment_ids: Int[Array, "batch length"]) -> PrefixTrees:
    """Returns contiguous segments as trees with no branch."""
    length = segment_ids.shape[1]
    indices = jnp.arange(length)
    starts = segment_ids != jnp.roll(segment_ids, 1, axis=1)
    stops = jnp.where(jnp.roll(starts, -1, axis=1), indices + 1, length)
    ends = jax.lax.cummin(stops, axis=1, reverse=True)
    return PrefixTrees(ends, jnp.where(starts, -1, indices - 1), jnp.zeros_like(ends))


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


@functools.partial(jax.checkpoint, static_argnums=(0, 1))  # Its arrays are many times its inputs.
def _over_trees(
    config: DeltaNetConfig,
    levels: int,
    inputs: DeltaInputs,
    weights: DeltaWeights,
    trees: PrefixTrees,
) -> Float[Array, "batch length value_heads value_dim"]:
    """Runs the rule for each key head apart, so that devices can split the heads."""
    keys = config.key_heads * config.key_dim

    def by_head(x: Array) -> Array:
        return x.reshape(*x.shape[:-1], config.key_heads, -1)

    def channels_by_head(x: Array) -> Array:
        return jnp.concatenate([by_head(part) for part in jnp.split(x, [keys, 2 * keys], -1)], -1)

    inputs = DeltaInputs(channels_by_head(inputs.qkv), *map(by_head, inputs[1:]))
    weights = DeltaWeights(channels_by_head(weights.taps), *map(by_head, weights[1:]))
    split = HeadSplit.of(inputs.qkv, config.key_heads)
    packed = split.by_token if split and levels > 1 else lambda arrays: arrays
    inputs = packed(inputs)
    if split and not split.mesh.explicit_axes:
        inputs = jax.lax.with_sharding_constraint(inputs, NamedSharding(split.mesh, split.by_head))
    one = functools.partial(_key_head, config.shard(config.key_heads), levels)
    row = jax.vmap(one, in_axes=(-2, -2, None), out_axes=1)
    output = packed(jax.vmap(row, in_axes=(0, None, 0))(inputs, weights, trees))
    return output.reshape(*output.shape[:2], config.value_heads, -1)


class _Chunk(NamedTuple):
    """How a chunk's tokens are related. A level's state is the one after its latest token."""

    ancestors: Bool[Array, "chunk chunk"]  # A token counts as its own.
    source: Float[Array, "chunk levels"]  # The state from which its ancestors here went on, if any.
    last: Float[Array, "levels chunk"]  # Each level's last token here, if any.

    @classmethod
    def of(cls, levels: int, all_levels: Array, first: Array, own: PrefixTrees) -> "_Chunk":
        indices = jnp.arange(len(own.ends))
        related = (indices <= indices[:, None]) & (first + indices[:, None] < own.ends)
        outside = own.parents[related.argmax(axis=1)]
        source = jax.nn.one_hot(jnp.where(outside < 0, -1, all_levels[outside]), levels)
        last = jnp.where(own.levels == jnp.arange(levels)[:, None], indices, -1).max(axis=1)
        return cls(related, source, jax.nn.one_hot(last, len(indices)))


def _key_head(
    config: DeltaNetConfig,
    levels: int,
    inputs: DeltaInputs,
    weights: DeltaWeights,
    trees: PrefixTrees,
) -> Float[Array, "length group value_dim"]:
    length = len(trees.ends)
    size = min(chunk_size(config), next_power_of_2(length))
    earlier = ancestors(trees.parents, config.conv_width)
    history = [rows_at(inputs.qkv, earlier[:, age]) for age in range(config.conv_width - 1, 0, -1)]

    def in_chunks(x: Array) -> Array:
        padding = [(0, -length % size)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(-1, size, *x.shape[1:])

    tokens = by_value_head(config, delta_tokens(config, history, inputs, weights))
    tokens, chunked = jax.tree.map(in_chunks, (tokens, trees))
    related = functools.partial(_Chunk.of, levels, trees.levels)
    chunks = jax.vmap(related)(jnp.arange(0, length, size), chunked)
    output = jax.vmap(_value_head, in_axes=(2, None), out_axes=2)(tokens, chunks)
    return output.reshape(-1, *output.shape[2:])[:length]


def _value_head(tokens: DeltaTokens, chunks: _Chunk) -> Float[Array, "chunks chunk value_dim"]:
    def step(states: Array, own: _Step) -> tuple[Array, Any]:
        answers = einsum("tk,lkv->ltv", own.probes, states)
        sources = jnp.concatenate([own.source] * 2).T[..., None]
        known, recalled = jnp.split((answers * sources).sum(axis=0), 2)
        writes = own.writes - known
        kept = (own.kept[..., None] * states).sum(axis=1)
        return kept + einsum("ltk,tv->lkv", own.keys, writes), (writes, recalled)

    if tokens.log_decay.shape[-1] == 1:
        steps, mixing = jax.vmap(_prepared)(tokens, chunks)
    else:
        prepare = jax.checkpoint(lambda pair: _prepared(*pair))
        steps, mixing = jax.lax.map(prepare, (tokens, chunks), batch_size=_CHUNKS_TOGETHER)
    states = jnp.zeros((chunks.last.shape[1], tokens.k.shape[-1], tokens.v.shape[-1]), jnp.float32)
    _, (writes, recalled) = jax.lax.scan(step, states, steps)
    return recalled + einsum("nts,nsv->ntv", mixing, writes)


class _Step(NamedTuple):
    """What the scan needs of a chunk."""

    probes: Float[Array, "twice_chunk key_dim"]  # Times the state: what it knows, and recalls.
    source: Float[Array, "chunk levels"]
    writes: Float[Array, "chunk value_dim"]  # What the tokens would write into an empty state.
    keys: Float[Array, "levels chunk key_dim"]  # As they have decayed by each level's last token.
    kept: Float[Array, "levels levels decays"]  # How much of each old state is in each new one.


def _prepared(tokens: DeltaTokens, chunk: _Chunk) -> tuple[_Step, Float[Array, "chunk chunk"]]:
    """Returns the scan's operands, and the share of each token's write in each output."""
    q, k, v, beta, log_decay = tokens
    earlier = jnp.tri(len(beta), k=-1, dtype=bool)
    on_path = jnp.where(chunk.ancestors[..., None], log_decay, 0)
    # Summed between each pair: a difference of running sums would lose small decays beside large.
    between = einsum("tud,us->tsd", on_path, earlier)
    decays = jnp.where(chunk.ancestors[..., None], jnp.exp(between), 0)
    from_start = jnp.exp(on_path.sum(axis=1))
    inverse = _inverse(jnp.where(earlier, beta[:, None] * decayed_products(k, k, decays), 0))
    solve = functools.partial(einsum, "ts,sd->td", inverse * beta)
    untouched = jnp.diag(1 - chunk.last.sum(axis=1))[..., None]
    remaining = from_start[:, None] * chunk.source[..., None]
    step = _Step(
        probes=jnp.concatenate([solve(from_start * k), from_start * q]),
        source=chunk.source,
        writes=solve(v),
        keys=exact_dot(chunk.last, decays, (1, 0)) * k,
        kept=exact_dot(chunk.last, remaining, (1, 0)) + untouched,
    )
    return step, decayed_products(q, k, decays)


@jax.custom_jvp
def _inverse(overlaps: Array) -> Array:
    return unit_lower_inverse(overlaps)


@_inverse.defjvp
def _inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _inverse(*primals)
    return inverse, -exact_dot(exact_dot(inverse, tangents[0], (1, 0)), inverse, (1, 0))
