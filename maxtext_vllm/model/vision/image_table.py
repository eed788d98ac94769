"""Gives images token ids past the vocabulary, so that a prompt with images is still a list of ids.

Each frame has one id, which stands in the place of each of its tokens. So whatever compares tokens,
such as a prefix tree or a prefix cache, tells two images apart, and shares a frame that is equal.
"""

import collections
import math
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from maxtext_vllm.model.vision.architecture import MediaConfig
from maxtext_vllm.model.vision.spans import Span, Spans

type Grid = tuple[int, int]
type Encode = Callable[[], Float[np.ndarray, "tokens width"]]


class _Frame(NamedTuple):
    image: Hashable
    first_row: int
    grid: Grid


class ImageTable:
    """Holds the tower's output on the host, up to `room` bytes. What it drops is encoded again.

    `first_id` is the size of the vocabulary. No frame has more than `longest_frame` tokens.
    """

    def __init__(self, config: MediaConfig, first_id: int, longest_frame: int, room: int) -> None:
        self.config = config
        self.first_id = first_id
        self.longest_frame = longest_frame
        self._room = room
        self._frames: list[_Frame] = []
        self._images: dict[Hashable, tuple[int, Encode]] = {}
        self._encoded: collections.OrderedDict[Hashable, np.ndarray] = collections.OrderedDict()
        self._lock = threading.Lock()  # A sampler with devices of its own has a thread.

    @property
    def end_id(self) -> int:
        return self.first_id + len(self._frames)

    def add(self, key: Hashable, grids: Sequence[Grid], encode: Encode) -> Int[np.ndarray, " ids"]:
        """Returns the id of each of an image's tokens. An equal `key` gets the same ones."""
        counts = list(map(math.prod, grids))
        with self._lock:
            if key not in self._images:
                self._images[key] = self.end_id, encode
                rows = np.cumsum([0, *counts[:-1]]).tolist()
                self._frames += [_Frame(key, *each) for each in zip(rows, grids, strict=True)]
        return self._images[key][0] + np.repeat(np.arange(len(grids)), counts)

    def spans(self, ids: Sequence[int] | np.ndarray) -> Spans:
        """Returns a span for each frame among `ids`, with the frame's id as its source."""
        ids = np.asarray(ids)
        (places,) = np.nonzero(ids >= self.first_id)
        spans = []
        while len(places):
            start, id_ = int(places[0]), int(ids[places[0]])
            grid = self._frames[id_ - self.first_id].grid
            count = math.prod(grid)
            if np.count_nonzero(ids[start : start + count] == id_) < count:
                raise ValueError(f"The image at token {start} is cut short.")
            spans.append(Span(start, start + count, id_, grid=grid))
            places = places[count:]
        return Spans(spans)

    def rows(self, id_: int) -> Float[np.ndarray, "tokens width"]:
        """Returns what the decoder takes in the place of a frame's tokens."""
        key, first, grid = self._frames[id_ - self.first_id]
        with self._lock:
            if key not in self._encoded:
                rows = self._images[key][1]()
                self._room -= rows.nbytes
                while self._room < 0 and self._encoded:
                    self._room += self._encoded.popitem(last=False)[1].nbytes
                self._encoded[key] = rows
            self._encoded.move_to_end(key)
            return self._encoded[key][first : first + math.prod(grid)]
