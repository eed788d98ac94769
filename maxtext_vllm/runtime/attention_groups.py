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


class GroupView:
    """A batch as this device's group has it, and the ways there and back. It is for `shard_map`.

    With no groups it is the whole batch, and nothing moves.
    """

    def __init__(self, plan: ShardingPlan, whole: ForwardBatch, num_pages: int) -> None:
        self._plan = plan
        self._grouped = grouped = whole.grouped
        self._copies = copies = plan.head_copies if grouped else 1
        self.batch = whole
        if grouped is None:
            return
        self._first = copies * jax.lax.axis_index(plan.group_axes) if plan.group_axes else 0
        group = self._first + jax.lax.axis_index(plan.head_axes) % copies
        self._tokens = grouped.tokens[group]
        neighbours = np.arange(plan.size(*plan.head_axes)).reshape(-1, copies).tolist()
        self._among: dict[str, Any] = {"axis_index_groups": neighbours, "tiled": True}
        block_tables, entry_tables = jax.tree.map(
            lambda tables: tables[grouped.sequences[group]] % num_pages,
            (whole.block_tables, whole.entry_tables),
        )
        self.batch = ForwardBatch(
            token_ids=self.own(whole.token_ids),
            positions=grouped.positions[group],
            query_start_loc=grouped.query_start_loc[group],
            seq_lens=grouped.seq_lens[group],
            block_tables=block_tables,
            last_visible=self.own(whole.last_visible),
            entry_tables=entry_tables,
        )

    def own[T](self, arrays: T) -> T:
        """Returns the group's rows of arrays that every device of the group has computed."""
        return jax.tree.map(lambda array: array[self._tokens], arrays) if self._grouped else arrays

    def whole(self, rows: Array) -> Array:
        """Returns every group's rows, in the order of the whole batch. This undoes `own`."""
        if self._copies > 1:
            rows = jax.lax.all_gather(rows, self._plan.head_axes, **self._among)
        return self._from_all_groups(rows)

    def queries(
        self, config: AttentionConfig, q: Array, sinks: Array | None
    ) -> tuple[AttentionConfig, Array, Array | None]:
        """Returns the config, queries and sinks of the heads that this device attends for."""
        if self._grouped is None:
            return config, q, sinks
        q = q[jax.lax.dynamic_slice_in_dim(self._grouped.tokens, self._first, self._copies).ravel()]
        if self._copies == 1:
            return config, q, sinks
        axes = self._plan.head_axes
        q = jax.lax.all_to_all(q, axes, split_axis=0, concat_axis=1, **self._among)
        return self._plan.in_group(config), q, jax.lax.all_gather(sinks, axes, **self._among)

    def outputs(self, output: Array) -> Array:
        """Returns this device's own heads, for the whole batch. This undoes `queries`."""
        if self._copies > 1:
            axes = self._plan.head_axes
            output = jax.lax.all_to_all(output, axes, split_axis=1, concat_axis=0, **self._among)
        return self._from_all_groups(output)

    def _from_all_groups(self, rows: Array) -> Array:
        if self._grouped is None:
            return rows
        if self._plan.group_axes:
            rows = jax.lax.all_gather(rows, self._plan.group_axes, tiled=True)
        return rows[self._grouped.places]
