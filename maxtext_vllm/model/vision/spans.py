"""Where a prompt has embeddings in place of tokens, and what that means for its positions."""

import bisect
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int


class Span(NamedTuple):
    """The tokens from `start` to `stop` take the rows of `source`, from `first_row` on.

    `source` is an array on the host, or the key of an image in the encoder cache. A span that is
    one frame of an image has the `grid` of its rows and columns.
    """

    start: int
    stop: int
    source: Any
    first_row: int = 0
    grid: tuple[int, int] | None = None


class Spans:
    """A prompt's spans. Tokens after the prompt may be asked about too."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self.spans = sorted(spans, key=lambda span: span.start)
        self._stops = [span.stop for span in self.spans]
        # With multimodal RoPE, a frame takes as many positions as its longer side has tokens.
        saved = [s.stop - s.start - max(s.grid) if s.grid else 0 for s in self.spans]
        self._saved_before = np.cumsum([0, *saved])

    def _indices(self, start: int, stop: int) -> Iterator[int]:
        index = bisect.bisect_right(self._stops, start)
        while index < len(self.spans) and self.spans[index].start < stop:
            yield index
            index += 1

    def within(self, start: int, stop: int) -> Iterator[Span]:
        """Yields the parts of spans that lie between two positions."""
        for index in self._indices(start, stop):
            span = self.spans[index]
            first = max(span.start, start)
            row = span.first_row + first - span.start
            yield span._replace(start=first, stop=min(span.stop, stop), first_row=row)

    def uncut(self, stop: int) -> int:
        """Returns `stop`, or the start of the frame that a chunk would cut by ending there."""
        for index in self._indices(stop, stop):
            if self.spans[index].grid:
                return self.spans[index].start
        return stop

    def rope_positions(self, start: int, stop: int) -> Int[np.ndarray, "tokens 3"]:
        """Returns multimodal RoPE's time, row and column of each token. For text they are equal."""
        places = np.arange(start, stop)
        passed = np.searchsorted(self._stops, places, side="right")
        positions = np.repeat((places - self._saved_before[passed])[:, None], 3, axis=1)
        for index in self._indices(start, stop):
            span = self.spans[index]
            if span.grid:
                own = np.arange(max(span.start, start), min(span.stop, stop))
                rows, columns = np.divmod(own - span.start, span.grid[1])
                within = np.stack([0 * rows, rows, columns], axis=1)
                positions[own - start] = span.start - self._saved_before[index] + within
        return positions

    def last_visible(self, start: int, stop: int) -> Int[np.ndarray, " tokens"]:
        """Returns the last position that each token sees, where a frame's see each other."""
        last = np.arange(start, stop)
        for span in self.within(start, stop):
            if span.grid:
                last[span.start - start : span.stop - start] = span.stop - 1
        return last
