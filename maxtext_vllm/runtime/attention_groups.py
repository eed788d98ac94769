"""Data-parallel attention: each group of devices attends for the sequences whose pages it holds.

Pages are numbered through the groups in turn, so a sequence's pages say which group has it. Queries
travel to that group, and the results travel back. Keys and values do not: each group's devices
have computed them already.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from maxtext_vllm.backends.paged import KVPages, PagedAttention
from maxtext_vllm.model.architecture import AttentionConfig
from maxtext_vllm.model.batch import ForwardBatch, GroupedBatch
from maxtext_vllm.runtime import batching
from maxtext_vllm.runtime.batching import Buckets, SequenceChunk, padded
from maxtext_vllm.runtime.sharding_plan import ShardingPlan
from maxtext_vllm.utils.integers import cdiv

_IMBALANCE = 2  # A group has room for this many times its even share of a pass.


@dataclasses.dataclass(frozen=True)
class AttentionGroups:
    count: int
    pages_in_each: int
    buckets: Buckets

    def capacity(self, size: int) -> int:
        """Returns how many tokens a group has room for in a pass of this size.

        The largest pass takes any batch.
        """
        if size == self.buckets.largest:
            return size
        return self.buckets.fit(cdiv(_IMBALANCE * size, self.count))

    def pass_size(self, chunks: Sequence[SequenceChunk]) -> int:
        """Returns the smallest pass size that has room for the fullest group."""
        loads = [sum(len(chunks[i].token_ids) for i in own) for own in self._members(chunks)]
        fitting = (size for size in self.buckets.sizes if size >= sum(loads))
        return next(size for size in fitting if self.capacity(size) >= max(loads))

    def pack(self, chunks: Sequence[SequenceChunk], size: int, num_sequences: int) -> GroupedBatch:
        capacity = self.capacity(size)
        num_sequences = min(num_sequences, capacity)
        starts = list(itertools.accumulate((len(c.token_ids) for c in chunks), initial=0))
        places = np.zeros(size, np.int32)
        rows = []
        for group, own in enumerate(self._members(chunks)):
            tokens = [token for i in own for token in range(starts[i], starts[i + 1])]
            places[tokens] = group * capacity + np.arange(len(tokens))
            batch = batching.pack([chunks[i] for i in own], capacity, num_sequences)
            packed = batch.positions, batch.query_start_loc, batch.seq_lens
            rows.append((padded(tokens, capacity), padded(own, num_sequences), *packed))
        stacked: list[Any] = [*map(np.stack, zip(*rows, strict=True)), places]
        return GroupedBatch(*stacked)

    def _members(self, chunks: Sequence[SequenceChunk]) -> list[list[int]]:
        """Returns the indices of each group's chunks.

        A chunk's last page says which group has it, since one behind a window is given as page 0.
        """
        members: list[list[int]] = [[] for _ in range(self.count)]
        for index, chunk in enumerate(chunks):
            members[chunk.tables[0][-1] // self.pages_in_each].append(index)
        return members


def attend_in_groups(
    kernel: PagedAttention,
    plan: ShardingPlan,
    config: AttentionConfig,
    q: Array,
    k: Array | None,
    v: Array | None,
    sinks: Array | None,
    cache: KVPages,
    batch: ForwardBatch,
) -> tuple[Array, KVPages]:
    """Runs `kernel` on this device's group's sequences. It is called inside `shard_map`."""
    grouped = batch.grouped
    assert grouped is not None
    copies = plan.head_copies
    first = copies * jax.lax.axis_index(plan.group_axes) if plan.group_axes else 0
    group = first + jax.lax.axis_index(plan.head_axes) % copies
    tokens = grouped.tokens[group]
    own_batch = ForwardBatch(
        token_ids=batch.token_ids[tokens],
        positions=grouped.positions[group],
        query_start_loc=grouped.query_start_loc[group],
        seq_lens=grouped.seq_lens[group],
        block_tables=batch.block_tables[grouped.sequences[group]] % len(cache.keys),
        last_visible=None if batch.last_visible is None else batch.last_visible[tokens],
    )
    k, v = jax.tree.map(lambda array: array[tokens], (k, v))
    q = q[jax.lax.dynamic_slice_in_dim(grouped.tokens, first, copies).ravel()]
    if copies > 1:
        config = plan.in_group(config)
        neighbours = np.arange(plan.size(*plan.head_axes)).reshape(-1, copies).tolist()
        among: dict[str, Any] = {"axis_index_groups": neighbours, "tiled": True}
        q = jax.lax.all_to_all(q, plan.head_axes, split_axis=0, concat_axis=1, **among)
        sinks = jax.lax.all_gather(sinks, plan.head_axes, **among)
    output, cache = kernel(config, q, k, v, sinks, cache, own_batch)
    if copies > 1:
        output = jax.lax.all_to_all(output, plan.head_axes, split_axis=1, concat_axis=0, **among)
    if plan.group_axes:
        output = jax.lax.all_gather(output, plan.group_axes, tiled=True)
    return output[grouped.places], cache
