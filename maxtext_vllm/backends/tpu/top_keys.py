"""The indexer's choice of keys, with no sort and no gather of single numbers, which suit no TPU.

It reads whole pages of keys, finds the lowest chosen score by counting, and lists the chosen keys
by matrix products. tokamax's and tpu-inference's indexers take only keys rounded to FP8, and so
would choose other keys than the trainer does.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, UInt32

from maxtext_vllm.backends.sparse import Lines, Region, read
from maxtext_vllm.backends.xla.attention import by_tiles
from maxtext_vllm.backends.xla.matmul import einsum
from maxtext_vllm.backends.xla.sparse_attention import TILE_NUMBERS, IndexQueries, index_scores
from maxtext_vllm.model.batch import ForwardBatch
from maxtext_vllm.utils.integers import cdiv

type Ranks = UInt32[Array, "rows keys"]  # In the order of the scores, with 0 for a hidden key.

_LANES = 128
_SCORED_KEYS = 4096  # So many are scored at once,
_COUNTED_TILES = 4  # and so many times that are counted or listed.
_DECODE_ROWS = 8
_MOST_QUERIES = 128


def serves(region: Region) -> bool:
    return region.page_size % region.stride == 0


def top_keys(
    top_k: int, queries: IndexQueries, lines: Lines, region: Region, batch: ForwardBatch
) -> Int[Array, "tokens top_k"]:
    """Returns the indices of each token's best keys, and then -1s. Of equal keys, the earlier."""
    counts, most = region.counts(batch), region.most(batch)
    page_keys = region.page_size // region.stride
    page_width = page_keys * region.span * lines.shape[1]
    unit = math.lcm(page_keys, _LANES)
    scored = cdiv(min(most, _SCORED_KEYS), unit) * unit
    counted = min(cdiv(most, scored), _COUNTED_TILES) * scored
    capacity = cdiv(most, counted) * counted

    def choose(sequences: Array, tokens: Array) -> Array:
        own = jax.tree.map(lambda x: x[tokens], queries)
        seen = counts.at[tokens].get(mode="fill", fill_value=0)

        def score(tile: Array, ranks: Ranks) -> Ranks:
            indices = tile * scored + jnp.arange(scored)
            addresses = region.addresses(batch, sequences, indices[::page_keys])
            pages = read(lines, addresses, page_width, queries.q.dtype)
            keys = pages.reshape(len(sequences), scored, -1)[..., : region.width]
            visible = indices < seen[..., None]
            new = jnp.where(visible, _ordered(index_scores(own, keys, visible)), 0)
            return jax.lax.dynamic_update_slice(ranks, new.reshape(-1, scored), (0, tile * scored))

        ranks = jnp.zeros((tokens.size, capacity), jnp.uint32)
        ranks = jax.lax.fori_loop(0, cdiv(seen.max(), scored), score, ranks)
        return _best(top_k, ranks, counted, cdiv(seen.max(), counted)).reshape(*tokens.shape, top_k)

    numbers_each = max(scored * queries.q.shape[1], capacity, top_k * _LANES)
    query_tile = min(max(1, TILE_NUMBERS // numbers_each), _MOST_QUERIES)
    selection = jnp.full((len(counts), top_k), -1, jnp.int32)
    return by_tiles(choose, selection, batch, _DECODE_ROWS, query_tile)


def _ordered(scores: Array) -> Array:
    bits = jax.lax.bitcast_convert_type(scores, jnp.uint32)
    return jnp.where(scores < 0, ~bits, bits | jnp.uint32(1 << 31))


def _best(top_k: int, ranks: Ranks, size: int, tiles: Array) -> Int[Array, "rows top_k"]:
    """Lists each row's best keys, which lie in the first `tiles` runs of `size`."""
    rows = len(ranks)

    def tile(index: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(ranks, index * size, size, axis=1)

    def reaching(levels: UInt32[Array, "levels rows"]) -> Int[Array, "levels rows"]:
        def add(index: Array, totals: Array) -> Array:
            return totals + (tile(index) >= levels[..., None]).sum(axis=-1)

        totals: Array = jax.lax.fori_loop(0, tiles, add, jnp.zeros(levels.shape, jnp.int32))
        return totals

    def next_two_bits(step: Array, lowest: Array) -> Array:
        shift = (30 - 2 * step).astype(jnp.uint32)
        levels = lowest | jnp.arange(1, 4, dtype=jnp.uint32)[:, None] << shift
        return jnp.where(reaching(levels) >= top_k, levels, lowest).max(axis=0)

    # It starts from a level between the hidden keys and all others, for a row with too few.
    lowest = jnp.maximum(jax.lax.fori_loop(0, 16, next_two_bits, jnp.zeros(rows, jnp.uint32)), 1)

    def listed(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        indices, taken, room_for_ties = state
        blocks = tile(index).reshape(rows, -1, _LANES)
        ties = blocks == lowest[:, None, None]
        within, before = _running_counts(ties)
        early = within + before[..., None] <= room_for_ties[:, None, None]
        chosen = (blocks > lowest[:, None, None]) | (ties & early)
        places = _places(chosen, jnp.arange(top_k) - taken[:, None])
        indices = jnp.where(places < 0, indices, index * size + places)
        return indices, taken + chosen.sum(axis=(1, 2)), room_for_ties - ties.sum(axis=(1, 2))

    none, above = jnp.full((rows, top_k), -1, jnp.int32), reaching(lowest[None] + 1)[0]
    best: Array = jax.lax.fori_loop(0, tiles, listed, (none, 0 * above, top_k - above))[0]
    return best


def _running_counts(marks: Bool[Array, "rows blocks lanes"]) -> tuple[Array, Array]:
    """Returns the marks of its block up to and with each lane, and the marks before each block."""
    # Counts of up to 256 are exact in bfloat16.
    within = einsum("rbl,ml->rbm", marks.astype(jnp.bfloat16), jnp.tri(_LANES)).astype(jnp.int32)
    totals = within[..., -1]
    return within, jnp.cumsum(totals, axis=1) - totals


def _places(marks: Bool[Array, "rows blocks lanes"], wanted: Int[Array, "rows count"]) -> Array:
    """Returns where the marks of these numbers are in their row, or -1 for one that it lacks."""
    within, before = _running_counts(marks)
    numbers = wanted[..., None] - before[:, None]  # Of each wanted mark, within each block.
    holds = (numbers >= 0) & (numbers < within[:, None, :, -1])
    counts = einsum("rkb,rbl->rkl", holds.astype(jnp.bfloat16), within)
    lanes = (counts <= (holds * numbers).sum(axis=-1, keepdims=True)).sum(axis=-1)
    blocks = (holds * jnp.arange(marks.shape[1])).sum(axis=-1)
    return jnp.where(holds.any(axis=-1), blocks * _LANES + lanes, -1)
