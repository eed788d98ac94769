"""From runs of tokens to padded ragged batches, in a few fixed shapes."""

import bisect
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from maxtext_vllm.backends.paged import RaggedBatch


class Run(NamedTuple):
    """New tokens of one sequence, the first at position `start`, and the sequence's pages."""

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]


@dataclasses.dataclass(frozen=True)
class Buckets:
    """Ascending sizes, each with a compiled program."""

    sizes: tuple[int, ...]

    @classmethod
    def covering(cls, sizes: Sequence[int], most: int) -> "Buckets":
        """The fewest of `sizes` that reach `most`, or all of them."""
        return cls(tuple(sizes[: bisect.bisect_left(sizes, most) + 1]))

    @property
    def largest(self) -> int:
        return self.sizes[-1]

    def fit(self, count: int) -> int:
        return self.sizes[bisect.bisect_left(self.sizes, count)]


def split(runs: Sequence[Run], most_tokens: int, most_runs: int) -> Iterator[list[Run]]:
    """Pieces that each fit a batch, in order: a run may read pages that an earlier one fills."""
    piece: list[Run] = []
    room = most_tokens
    for run in runs:
        done = 0
        while done < len(run.tokens):
            part = run.tokens[done : done + room]
            piece.append(Run(part, run.start + done, run.pages))
            done, room = done + len(part), room - len(part)
            if not room or len(piece) == most_runs:
                yield piece
                piece, room = [], most_tokens
    if piece:
        yield piece


def independent(runs: Sequence[Run], page_size: int) -> Iterator[list[Run]]:
    """Groups, in order, in which no run reads a page that another writes."""
    group: list[Run] = []
    written: set[int] = set()
    for run in runs:
        first, last = run.start // page_size, (run.start + len(run.tokens) - 1) // page_size
        if not written.isdisjoint(run.pages[:first]):
            yield group
            group, written = [], set()
        group.append(run)
        written.update(run.pages[first : last + 1])
    yield group


def pack(runs: Sequence[Run], size: int, most_runs: int, table_width: int) -> RaggedBatch:
    """Fresh arrays every time: on a CPU the device may still be reading the last ones."""
    rows = min(size, most_runs)
    tokens, positions = np.zeros((2, size), np.int32)
    starts, lengths = np.zeros(rows + 1, np.int32), np.zeros(rows, np.int32)
    table = np.zeros((rows, table_width), np.int32)
    end = 0
    for row, run in enumerate(runs):
        begin, end = end, end + len(run.tokens)
        lengths[row] = run.start + len(run.tokens)
        tokens[begin:end] = run.tokens
        positions[begin:end] = np.arange(run.start, lengths[row])
        starts[row] = begin
        pages = run.pages[:table_width]
        table[row, : len(pages)] = pages
    starts[len(runs) :] = end
    return RaggedBatch(*cast(Any, (tokens, positions, starts, lengths, table)))
