"""Cuts a ragged batch's attention into items of like cost, on the device.

A sequence's *rows* count its new tokens, and within each the query heads that share a KV head. A
*tile* is a run of rows, and a *block* a run of keys. An item attends from one tile to some of its
blocks: all of them, unless that would leave multiprocessors idle. Then the tile is *split*, each
item writes a partial result to a slot, and a second kernel merges those.

Layers with the same window have the same plan, and XLA computes it once for them all.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from maxtext_vllm.backends.paged import first_visible, token_shape
from maxtext_vllm.model.architecture import AttentionConfig
from maxtext_vllm.model.batch import ForwardBatch
from maxtext_vllm.utils.integers import cdiv


class Tiling(NamedTuple):
    """Tiles are split until there are `items` for each KV head, of `least_blocks` or more."""

    rows: int
    keys: int
    warps: int
    stages: int
    items: int
    least_blocks: int = 1


@dataclasses.dataclass(frozen=True)
class Shape:
    """What a pair of attention kernels is compiled for.

    With `past_only`, every new token is taken to stand at its sequence's last cached position.
    """

    config: AttentionConfig
    page_size: int
    tiling: Tiling
    past_only: bool = dataclasses.field(default=False, kw_only=True)

    @property
    def kv_heads(self) -> int:
        return token_shape(self.config)[1]

    @property
    def group(self) -> int:
        return self.config.heads // self.kv_heads

    @property
    def merged_rows(self) -> int:
        """Returns how many of a tile's rows one program merges."""
        return 1 if self.tiling.rows <= 16 else self.tiling.rows // 8


def key_segments(config: AttentionConfig) -> list[tuple[int, int]]:
    """Returns the start and size of each part of a key.

    A latent key is in two parts, since whole it would be padded to twice its size.
    """
    if latent := config.latent:
        return [(0, latent.kv_rank), (latent.kv_rank, latent.rope_dim)]
    return [(0, config.head_dim)]


class Tiles(NamedTuple):
    """Tiles of rows. `num_rows` is the sequence's, and `context` its first new token's position."""

    sequence: Array
    first_token: Array
    context: Array
    first_row: Array
    num_rows: Array


class Items(NamedTuple):
    """The items of work. `split` counts within a tile. `slot` is -1 where the tile is whole."""

    total: Array
    tiles: Tiles
    first_block: Array
    end_block: Array
    split: Array
    slot: Array


class Merges(NamedTuple):
    total: Array
    tiles: Tiles
    first_slot: Array
    num_slots: Array


def max_slots(tiling: Tiling) -> int:
    """Returns the most slots that a plan can need.

    A split tile has more than one item's share of the blocks, so it takes at most twice its share
    of slots.
    """
    return 2 * tiling.items


def plan(
    batch: ForwardBatch, selected: Bool[Array, " sequences"], shape: Shape, max_tiles: int
) -> tuple[Items, Merges]:
    """Plans the work of the `selected` sequences, which have at most `max_tiles` tiles in all."""
    config, group, tiling = shape.config, shape.group, shape.tiling
    query_lens = jnp.diff(batch.query_start_loc)
    contexts = batch.seq_lens - query_lens
    if shape.past_only:
        selected, contexts = selected & (contexts > 0), contexts - 1
    num_rows = jnp.where(selected, query_lens * group, 0)
    sequence, index, num_tiles = spread(cdiv(num_rows, tiling.rows), max_tiles)
    tiles = Tiles(
        sequence=sequence,
        first_token=batch.query_start_loc[sequence],
        context=contexts[sequence],
        first_row=index * tiling.rows,
        num_rows=num_rows[sequence],
    )
    first_key, last_key = visible_range(tiles, group, config, tiling.rows)
    if batch.last_visible is not None:
        last_key = batch.last_visible[tiles.first_token + last_key - tiles.context]
    if shape.past_only:
        first_key, last_key = first_visible(config, tiles.context), tiles.context
    first_block = first_key // tiling.keys
    end_block = last_key // tiling.keys + 1
    blocks = jnp.where(jnp.arange(max_tiles) < num_tiles, end_block - first_block, 0)

    most_blocks = jnp.maximum(cdiv(blocks.sum(), tiling.items), tiling.least_blocks)
    splits = cdiv(blocks, most_blocks)
    slots = jnp.where(splits > 1, splits, 0)
    first_slot = jnp.cumsum(slots) - slots

    tile, split, num_items = spread(splits, max_tiles + tiling.items)
    even = cdiv(blocks, jnp.maximum(splits, 1))[tile]
    start = first_block[tile] + split * even
    items = Items(
        total=num_items,
        tiles=jax.tree.map(lambda field: field[tile], tiles),
        first_block=start,
        end_block=jnp.minimum(start + even, end_block[tile]),
        split=split,
        slot=jnp.where(splits[tile] > 1, first_slot[tile] + split, -1),
    )
    merged, _, num_merges = spread(jnp.minimum(slots, 1), min(tiling.items, max_tiles))
    merged_tiles = jax.tree.map(lambda field: field[merged], tiles)
    return items, Merges(num_merges, merged_tiles, first_slot[merged], slots[merged])


def visible_range(
    tiles: Tiles, group: int, config: AttentionConfig, rows: int
) -> tuple[Array, Array]:
    """Returns the positions of the first and last keys that a tile's rows see, if causal."""
    last_row = jnp.minimum(tiles.first_row + rows, tiles.num_rows) - 1
    last_key = tiles.context + jax.lax.div(last_row, jnp.int32(group))
    first_query = tiles.context + jax.lax.div(tiles.first_row, jnp.int32(group))
    return first_visible(config, first_query), last_key


def spread(counts: Int[Array, " owners"], size: int) -> tuple[Array, Array, Int[Array, "1"]]:
    """Lists each owner `counts` times. Gives each place's owner and its index, and the total."""
    ends = jnp.cumsum(counts, dtype=jnp.int32)
    places = jnp.arange(size, dtype=jnp.int32)
    owners = (ends[:-1] <= places[:, None]).sum(axis=1, dtype=jnp.int32)
    return owners, places - (ends - counts)[owners], ends[-1:]
