"""Which tokens come before each token of a dense batch, whatever its segments, mask or trees."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from maxtext_vllm.backends.xla.dense_attention import visible_keys
from maxtext_vllm.model.batch import DenseBatch


def parents_and_depths(
    batch: DenseBatch,
) -> tuple[Int[Array, "batch length"], Int[Array, "batch length"]]:
    """Returns the last token that each one sees before itself, and how many it sees."""
    if batch.trees is not None:
        return batch.trees.parents, batch.positions
    order = jnp.broadcast_to(jnp.arange(batch.positions.shape[1]), batch.positions.shape)
    if batch.segment_ids is None and batch.mask is None:
        return order - 1, order
    earlier = visible_keys(batch, None) & (order[:, None] < order[..., None])
    return jnp.where(earlier, order[:, None], -1).max(axis=2), earlier.sum(axis=2)


def ancestors(parents: Int[Array, " length"], count: int) -> Int[Array, "length count"]:
    """Returns each token's own index, and then those before it, nearest first. -1 is none."""
    table = jnp.arange(len(parents))[:, None]
    while table.shape[1] < count:
        beyond = jnp.where(table[:, -1] < 0, -1, parents[table[:, -1]])
        table = jnp.concatenate([table, rows_at(table, beyond, -1)], axis=1)
    return table[:, :count]


def rows_at(x: Array, indices: Array, absent: int = 0) -> Array:
    """Returns the rows of `x` at `indices`, filled with `absent` where an index is -1."""
    return jnp.where(indices[..., None] < 0, absent, x[indices])
