"""A tensor that stays in its checkpoint, so that each host reads only the parts that it holds."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

type Box = tuple[slice, ...]
"""A start and a stop on every axis."""


def box_of(index: Sequence[slice], shape: Sequence[int]) -> Box:
    return tuple(slice(*part.indices(size)[:2]) for part, size in zip(index, shape, strict=True))


def whole_box(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


def overlap(first: Box, second: Box) -> Box | None:
    pairs = zip(first, second, strict=True)
    box = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
    return box if all(part.start < part.stop for part in box) else None


def span_of(boxes: Sequence[Box]) -> Box:
    """Returns the smallest box that holds them all."""
    by_axis = zip(*boxes, strict=True)
    return tuple(slice(min(p.start for p in each), max(p.stop for p in each)) for each in by_axis)


def relative_to(inner: Box, outer: Box) -> Box:
    pairs = zip(inner, outer, strict=True)
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)


@dataclasses.dataclass(frozen=True)
class LazyTensor:
    """A tensor that is read in boxes.

    `read` takes all of a host's boxes at once, since they may share a compressed chunk.
    """

    shape: tuple[int, ...]
    read: Callable[[Sequence[Box]], list[np.ndarray]]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def take(self, axis: int, positions: np.ndarray) -> "LazyTensor":
        """Selects positions as `np.take` does, but a position past the end gives zeros."""
        axis %= self.ndim
        length = self.shape[axis]

        def span(box: Box) -> slice:
            wanted = np.minimum(positions[box[axis]], length - 1)
            return slice(int(wanted.min()), int(wanted.max()) + 1)

        def taken(box: Box, block: np.ndarray) -> np.ndarray:
            wanted = positions[box[axis]]
            result = block.take(wanted - span(box).start, axis, mode="clip")
            np.moveaxis(result, axis, 0)[wanted >= length] = 0
            return result

        def read(boxes: Sequence[Box]) -> list[np.ndarray]:
            blocks = self.read([_with(box, axis, span(box)) for box in boxes])
            return [taken(box, blocks.pop(0)) for box in boxes]

        return LazyTensor(_with(self.shape, axis, len(positions)), read)

    def at(self, axis: int, position: int) -> "LazyTensor":
        """Returns one slice along `axis`, without that axis."""
        axis %= self.ndim
        one = slice(position, position + 1)

        def read(boxes: Sequence[Box]) -> list[np.ndarray]:
            blocks = self.read([(*box[:axis], one, *box[axis:]) for box in boxes])
            return [block.squeeze(axis) for block in blocks]

        return LazyTensor(_with(self.shape, axis), read)

    def unflattened(self, count: int) -> "LazyTensor":
        """Cuts the first axis into `count` equal parts, which become a new first axis."""
        rows = self.shape[0] // count

        def parts(box: Box) -> list[Box]:
            outer, inner, *rest = box
            starts = range(outer.start * rows, outer.stop * rows, rows)
            return [(slice(at + inner.start, at + inner.stop), *rest) for at in starts]

        def read(boxes: Sequence[Box]) -> list[np.ndarray]:
            blocks = self.read([part for box in boxes for part in parts(box)])
            return [np.stack([blocks.pop(0) for _ in parts(box)]) for box in boxes]

        return LazyTensor((count, rows, *self.shape[1:]), read)


@dataclasses.dataclass(frozen=True)
class LazyExperts:
    """Quantized matrices, each of which can only be read whole. `read` gives a `CodedMatrix`."""

    count: int
    size: int
    read: Callable[[int], Any]


def _with[T](values: tuple[T, ...], index: int, *new: T) -> tuple[T, ...]:
    return *values[:index], *new, *values[index + 1 :]
