"""Packs chunks of sequences into padded arrays, in a few fixed shapes.

A scheduler gives `SequenceChunk`s, the device gets `StepInputs`, and a layer sees a `ForwardBatch`.
"""

import bisect
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from maxtext_vllm.model.batch import ForwardBatch
from maxtext_vllm.model.vision.architecture import MediaConfig
from maxtext_vllm.model.vision.spans import Spans
from maxtext_vllm.runtime.token_slots import NO_SLOT


class SequenceChunk(NamedTuple):
    """New tokens of one sequence, the first at position `start`, and all the sequence's pages.

    A token that is still on the device is given as its `placeholder`. If only the device knows
    where the chunk starts, `rewind` is the slot of `last_tokens` whose number it takes off `start`.
    `spans` are the whole sequence's, if it has embeddings in place of some tokens.
    """

    token_ids: Sequence[int]
    start: int
    pages: list[int] | tuple[list[int], ...]  # A list for each cache group, if there are several.
    lora_slot: int = -1
    rewind: int = NO_SLOT
    spans: Spans | None = None

    @property
    def tables(self) -> tuple[list[int], ...]:
        return self.pages if isinstance(self.pages, tuple) else (self.pages,)


def placeholder(index: Any) -> Any:
    """Returns the id that stands for the token last sampled at `index`. It is its own inverse."""
    return -1 - index


class Rewinds(NamedTuple):
    """The `rewind` of each token's chunk, and of each sequence's."""

    tokens: Any
    sequences: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GivenRows:
    """Each token's row of `table`, which stands for its embedding, or else -1."""

    rows: Any
    table: Any
    config: MediaConfig = dataclasses.field(metadata={"static": True})


class StepInputs(NamedTuple):
    """All that the host sends for a pass. `BlockTables.assign` gives the rows and the updates.

    The block tables are on the device already, so `batch` has none. Its `rope_positions` have a
    column for each of three axes, which the device deals out to RoPE's pairs.
    """

    batch: ForwardBatch
    table_rows: Any  # For each cache group.
    table_updates: Any
    logits_indices: Any
    features: Any = None  # A draft head's, which are on the device already.
    rewinds: Rewinds | None = None
    given: GivenRows | None = None


@dataclasses.dataclass(frozen=True)
class Buckets:
    """Ascending sizes, each with a compiled program."""

    sizes: tuple[int, ...]

    @classmethod
    def covering(cls, sizes: Sequence[int], most: int) -> "Buckets":
        """Returns the buckets up to the first of `sizes` that reaches `most`, or all of them."""
        return cls(tuple(sizes[: bisect.bisect_left(sizes, most) + 1]))

    @property
    def largest(self) -> int:
        return self.sizes[-1]

    def fit(self, count: int) -> int:
        return self.sizes[bisect.bisect_left(self.sizes, count)]


def split(
    chunks: Sequence[SequenceChunk], max_tokens: int, max_sequences: int, whole_frames: bool = False
) -> Iterator[list[SequenceChunk]]:
    """Yields pieces that each fit a batch, in order: a chunk may read an earlier one's pages.

    With `whole_frames`, no piece ends within an image whose tokens see each other.
    """
    piece: list[SequenceChunk] = []
    room = max_tokens
    for chunk in chunks:
        start, end = chunk.start, chunk.start + len(chunk.token_ids)
        while start < end:
            stop = min(start + room, end)
            if whole_frames and chunk.spans:
                stop = max(chunk.spans.uncut(stop), start)
            assert piece or stop > start, "a chunk or a pass is too short for an image"
            if stop > start:
                part = chunk.token_ids[start - chunk.start : stop - chunk.start]
                piece.append(chunk._replace(token_ids=part, start=start))
            room -= stop - start
            start = stop
            if stop < end or not room or len(piece) == max_sequences:
                yield piece
                piece = []
                room = max_tokens
    if piece:
        yield piece


def independent(
    chunks: Sequence[SequenceChunk], page_sizes: Sequence[int]
) -> Iterator[list[SequenceChunk]]:
    """Splits chunks into ordered runs, in which none reads a page that an earlier one writes."""
    run: list[SequenceChunk] = []
    written: set[tuple[int, int]] = set()
    for chunk in chunks:
        reads: list[tuple[int, int]] = []
        writes: list[tuple[int, int]] = []
        for group, (pages, size) in enumerate(zip(chunk.tables, page_sizes, strict=True)):
            first = chunk.start // size
            last = (chunk.start + len(chunk.token_ids) - 1) // size
            reads += zip(itertools.repeat(group), pages[:first])
            writes += zip(itertools.repeat(group), pages[first : last + 1])
        if not written.isdisjoint(reads):
            yield run
            run = []
            written = set()
        run.append(chunk)
        written.update(writes)
    yield run


def padded(values: Any, size: int, fill: int = 0) -> np.ndarray:
    """Returns `values` padded to `size`, in a new array: a CPU device may still read the last."""
    result = np.full(size, fill, np.int32)
    result[: len(values)] = values
    return result


def lora_slots(chunks: Sequence[SequenceChunk], num_tokens: int) -> np.ndarray | None:
    """Returns each token's slot, or None if no token has one, so that the plain programs run."""
    if all(chunk.lora_slot < 0 for chunk in chunks):
        return None
    slots = np.repeat([c.lora_slot for c in chunks], [len(c.token_ids) for c in chunks])
    return padded(slots, num_tokens, fill=-1)


def pack_rewinds(chunks: Sequence[SequenceChunk], num_tokens: int, num_sequences: int) -> Rewinds:
    slots = np.array([chunk.rewind for chunk in chunks], np.int32)
    by_token = slots.repeat(np.array([len(chunk.token_ids) for chunk in chunks], np.int32))
    return Rewinds(padded(by_token, num_tokens, NO_SLOT), padded(slots, num_sequences, NO_SLOT))


def pack(chunks: Sequence[SequenceChunk], num_tokens: int, num_sequences: int) -> ForwardBatch:
    """Returns a batch on the host, with no block tables."""
    query_lens = np.array([len(chunk.token_ids) for chunk in chunks], np.int32)
    seq_lens = np.array([chunk.start for chunk in chunks], np.int32) + query_lens
    ends = np.cumsum(query_lens)
    token_ids = list(itertools.chain.from_iterable(chunk.token_ids for chunk in chunks))
    positions = np.arange(len(token_ids)) + np.repeat(seq_lens - ends, query_lens)
    arrays: dict[str, Any] = {
        "token_ids": padded(token_ids, num_tokens),
        "positions": padded(positions, num_tokens),
        "query_start_loc": padded(np.append(0, ends), num_sequences + 1, fill=len(token_ids)),
        "seq_lens": padded(seq_lens, num_sequences),
        "block_tables": None,
        "lora_slots": lora_slots(chunks, num_tokens),
    }
    return ForwardBatch(**arrays)
