"""The indexer's choice of keys, and attention over a list of keys for each query, in plain JAX."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from maxtext_vllm.backends.paged import token_shape, value_dim
from maxtext_vllm.backends.sparse import Lines, Region, read, token_width
from maxtext_vllm.backends.xla.attention import by_tiles
from maxtext_vllm.backends.xla.dense_attention import MASKED
from maxtext_vllm.backends.xla.elementwise import sum_of_terms
from maxtext_vllm.backends.xla.matmul import einsum
from maxtext_vllm.model.architecture import AttentionConfig
from maxtext_vllm.model.batch import ForwardBatch
from maxtext_vllm.utils.integers import cdiv

TILE_NUMBERS = 2**25  # About how many the temporaries of one tile of queries may take.
WORKING_BYTES = 32 * TILE_NUMBERS  # A bound for any back end, with the lists of addresses.
_DECODE_ROWS = 8
_LEAST_KEY_TILE = 256
_LARGEST = float(jnp.finfo(jnp.float32).max)


class IndexQueries(NamedTuple):
    """A key's score is the weighted sum, over the heads, of the ReLU of its product with `q`."""

    q: Float[Array, "*tokens heads dim"]
    weights: Float[Array, "*tokens heads"]


def index_scores(
    queries: IndexQueries,
    keys: Float[Array, "rows keys dim"],
    visible: Bool[Array, "rows queries keys"],
) -> Float[Array, "rows queries keys"]:
    """Returns -inf for a hidden key, and a finite score for any other. NaN ranks first."""
    products = jax.nn.relu(einsum("rqhd,rsd->rqhs", queries.q, keys))
    scores = jnp.nan_to_num((products * queries.weights[..., None]).sum(axis=2), nan=_LARGEST)
    return jnp.where(visible, jnp.where(scores == 0, 0, scores), -jnp.inf)  # -0 would rank lower.


def top_keys(
    top_k: int, queries: IndexQueries, lines: Lines, region: Region, batch: ForwardBatch
) -> Int[Array, "tokens top_k"]:
    """Returns the indices of each token's best keys in any order, and then -1s.

    Of equal keys the earlier is taken. The cost follows the context that is present.
    """
    counts = region.counts(batch)
    tile = max(2 * top_k, _LEAST_KEY_TILE)

    def choose(sequences: Array, tokens: Array) -> Array:
        own = jax.tree.map(lambda x: x[tokens], queries)
        seen = counts.at[tokens].get(mode="fill", fill_value=0)

        def merge(step: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            indices = step * tile + jnp.arange(tile)
            addresses = region.addresses(batch, sequences, indices)
            keys = read(lines, addresses, region.width, queries.q.dtype)
            scores = index_scores(own, keys, indices < seen[..., None])
            candidates = jnp.concatenate([best[1], jnp.broadcast_to(indices, scores.shape)], -1)
            scores, places = jax.lax.top_k(jnp.concatenate([best[0], scores], -1), top_k)
            return scores, jnp.take_along_axis(candidates, places, -1)

        shape = *tokens.shape, top_k
        none = jnp.full(shape, -jnp.inf, jnp.float32), jnp.full(shape, -1, jnp.int32)
        chosen: Array = jax.lax.fori_loop(0, cdiv(seen.max(), tile), merge, none)[1]
        return chosen

    query_tile = max(1, TILE_NUMBERS // (tile * queries.q.shape[1]))
    selection = jnp.full((len(counts), top_k), -1, jnp.int32)
    return by_tiles(choose, selection, batch, _DECODE_ROWS, min(query_tile, 128))


def sparse_attention(
    config: AttentionConfig,
    q: Float[Array, "tokens heads dim"],
    lines: Lines,
    addresses: Int[Array, "tokens keys"],
    sinks: Float[Array, " heads"] | None,
) -> Float[Array, "tokens heads value_dim"]:
    """Attends to the vectors at each query's addresses, which have the `token_shape`.

    A query with none gets zeros. This is differentiable, in memory that is linear in the tokens.
    """
    parts, kv_heads, dim = token_shape(config)

    @jax.checkpoint
    def one_query(operands: tuple[Array, Array]) -> Array:
        query, own = operands
        vectors = read(lines, own, token_width(config), q.dtype).astype(q.dtype)
        vectors = vectors.reshape(-1, parts, kv_heads, dim)
        scores = einsum("kgd,skd->kgs", query.reshape(kv_heads, -1, dim), vectors[:, 0])
        scores = jnp.where(own < 0, MASKED, scores * config.query_scale)
        if sinks is not None:
            column = sinks.astype(jnp.float32).reshape(kv_heads, -1, 1)
            scores = jnp.concatenate([scores, column], axis=-1)
        weights = jax.nn.softmax(scores)[..., : len(own)].astype(q.dtype)
        output = einsum("kgs,skd->kgd", weights, vectors[:, -1, :, : value_dim(config)])
        return output.reshape(len(query), -1).astype(q.dtype)

    return in_tiles(
        one_query, (q, addresses), addresses.shape[1] * (token_width(config) + q.shape[1])
    )


def joined_splits(
    outputs: Float[Array, "tokens splits heads value_dim"],
    log_totals: Float[Array, "tokens splits heads"],
    sinks: Float[Array, " heads"] | None,
) -> Float[Array, "tokens heads value_dim"]:
    """Joins a kernel's results for parts of each list, by the logarithms of their denominators."""
    sink = MASKED if sinks is None else sinks.astype(jnp.float32)
    peak = jnp.maximum(log_totals.max(axis=1), sink)
    weights = jnp.exp(log_totals - peak[:, None])
    total = weights.sum(axis=1) + jnp.exp(sink - peak)
    return sum_of_terms(outputs * weights[..., None], jnp.dtype(jnp.float32)) / total[..., None]


def in_tiles[T](function: Callable[[T], Array], operands: T, numbers_each: int) -> Array:
    """Maps `function` over the first axis, for as many rows at once as `TILE_NUMBERS` allows."""
    length = len(jax.tree.leaves(operands)[0])
    most = max(1, TILE_NUMBERS // numbers_each)
    if length <= most:
        return jax.vmap(function)(operands)
    tile = 1 << most.bit_length() - 1  # It divides the usual lengths, which saves a second program.
    mapped: Array = jax.lax.map(function, operands, batch_size=tile)
    return mapped
