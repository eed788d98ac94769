"""Packs forests into rows, which come in a few lengths, and makes a pack's arrays."""

import dataclasses
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from maxtext_vllm.model.batch import DenseBatch, PrefixTrees
from maxtext_vllm.training.prefix_trees import Forest
from maxtext_vllm.training.stages import ImageRows

SHORTEST = 256  # Tokens on each device.
_OVERHEAD = 64  # Each pass also reads every weight, which is taken to cost as much as these tokens.


@dataclasses.dataclass(frozen=True)
class Layout:
    """A pack has `rows` rows, and each is split among `split` devices.

    A row has up to `preferred` tokens, unless one forest has more. A forest has up to `most`.
    """

    rows: int
    split: int
    preferred: int
    most: int

    def lengths(self, longest: int) -> list[int]:
        """Returns the lengths of rows, up to the first that holds `longest` tokens."""
        lengths = [SHORTEST]
        while lengths[-1] * self.split < longest:
            lengths.append(lengths[-1] + _step(lengths[-1]))
        return [length * self.split for length in lengths]


def _step(length: int) -> int:
    """Returns the gap to the next length. There are at most four in each doubling."""
    return max(SHORTEST // 2, 1 << max(length.bit_length() - 3, 0))


def rounded_down(tokens: int) -> int:
    """Returns the longest length for one device that is within `tokens`, or else the shortest."""
    return max(tokens - tokens % _step(tokens), SHORTEST)


class Plan(NamedTuple):
    """The forests in each row of one pack."""

    length: int
    rows: Sequence[Sequence[Forest]]


def plans(forests: Sequence[Forest], layout: Layout) -> list[Plan]:
    """Returns the packs that hold the forests at the least cost, of those that it tries."""
    if not forests:
        return []
    ordered = sorted(forests, key=lambda forest: -forest.size)
    lengths = layout.lengths(max(ordered[0].size, layout.preferred))

    def filled(capacity: int) -> list[Plan]:
        rows: list[list[Forest]] = []
        loads: list[int] = []
        for forest in ordered:
            index = next((i for i, n in enumerate(loads) if n + forest.size <= capacity), len(rows))
            if index == len(rows):
                rows.append([])
                loads.append(0)
            rows[index].append(forest)
            loads[index] += forest.size
        order = sorted(range(len(rows)), key=lambda index: -loads[index])
        packs = (order[i : i + layout.rows] for i in range(0, len(order), layout.rows))
        return [Plan(layout.lengths(loads[p[0]])[-1], [rows[i] for i in p]) for p in packs]

    def cost(packs: list[Plan]) -> int:
        return sum(pack.length + _OVERHEAD * layout.split for pack in packs)

    return min(map(filled, lengths), key=cost)


class Inputs(NamedTuple):
    tokens: Int[Any, "rows length"]
    batch: DenseBatch
    experts: Int[Any, "rows length experts"] | None  # Every layer's, one after another.
    images: ImageRows | None = None


class Targets(NamedTuple):
    """The tokens that a pack predicts: from which of its own, and their places in the batch."""

    sources: Int[np.ndarray, " scored"]
    tokens: Int[np.ndarray, " scored"]
    rows: Int[np.ndarray, " scored"]
    columns: Int[np.ndarray, " scored"]


def placed(plan: Plan) -> Iterator[tuple[int, int, Forest]]:
    """Yields each forest, after its row and the place at which it starts there."""
    for row, members in enumerate(plan.rows):
        starts = itertools.accumulate((forest.size for forest in members), initial=0)
        yield from zip(itertools.repeat(row), starts, members)


def arrays(plan: Plan, rows: int, values: int) -> tuple[Inputs, Targets]:
    """Returns a pack's arrays. `values` is the width of a sample's inputs."""
    shape = rows, plan.length
    inputs = np.zeros((*shape, values), np.int32)
    positions = np.zeros(shape, np.int32)
    ends = np.tile(np.arange(1, plan.length + 1, dtype=np.int32), (rows, 1))
    parents, levels = np.full((2, *shape), -1, np.int32)
    targets = [np.zeros((4, 0), np.int32)]
    for row, start, forest in placed(plan):
        levels[row, start : start + forest.size] = forest.levels
        for sample, own in zip(forest.samples, forest.paths, strict=True):
            path = start + own
            inputs[row, path] = sample.inputs
            positions[row, path] = np.arange(len(path))
            parents[row, path[1:]] = path[:-1]
            ends[row, path] = np.maximum(ends[row, path], path[-1] + 1)
            sources = row * plan.length + path[sample.sources]
            columns = sources, sample.targets, sample.row, sample.columns
            targets.append(np.array(np.broadcast_arrays(*columns), np.int32))
    batch: Any = DenseBatch(positions, trees=PrefixTrees(ends, parents, levels))  # type: ignore[arg-type]
    experts = inputs[..., 1:] if values > 1 else None
    return Inputs(inputs[..., 0], batch, experts), Targets(*np.concatenate(targets, axis=1))


def row_axes(groups: int, sizes: Sequence[int], groups_in_row: int) -> int:
    """Returns how many of the first mesh axes split a pack's rows, for each row to have enough."""
    rows = itertools.accumulate(sizes, operator.mul)
    return sum(count == 1 or count * groups_in_row <= groups for count in rows)
