"""Gathers one prompt's rows as its chunks are computed."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from maxtext_vllm.weights.pooling.sentence_files import Mode


class Pooler(Protocol):
    def positions(self, span: range) -> Sequence[int]:
        """Returns the positions in `span` whose rows it needs, in order."""

    def add(self, positions: Sequence[int], rows: np.ndarray) -> None: ...

    def result(self) -> np.ndarray: ...


class TokenPooler:
    """Keeps a row for each token that is wanted."""

    def __init__(self, wanted: Callable[[int], bool], width: int) -> None:
        self._wanted = wanted
        self._blocks = [np.zeros((0, width), np.float32)]

    def positions(self, span: range) -> Sequence[int]:
        return list(filter(self._wanted, span))

    def add(self, positions: Sequence[int], rows: np.ndarray) -> None:
        self._blocks.append(rows.copy())  # A view would keep the whole step's rows.

    def result(self) -> np.ndarray:
        return np.concatenate(self._blocks)


class SequencePooler:
    """Reduces the tokens at `pooled` to one row for each mode, and joins those rows."""

    def __init__(self, modes: Sequence[Mode], pooled: range) -> None:
        self._modes = modes
        self._pooled = pooled
        self._partial: dict[Mode, np.ndarray] = {}

    def positions(self, span: range) -> Sequence[int]:
        pooled = self._pooled
        match self._modes:
            case ["cls"]:
                pooled = pooled[:1]
            case ["lasttoken"]:
                pooled = pooled[-1:]
        return range(max(span.start, pooled.start), min(span.stop, pooled.stop))

    def add(self, positions: Sequence[int], rows: np.ndarray) -> None:
        for mode in dict.fromkeys(self._modes):
            so_far = self._partial.get(mode)
            match mode:
                case "cls":
                    row = rows[0].copy() if so_far is None else so_far
                case "lasttoken":
                    row = rows[-1].copy()
                case "max":
                    row = rows.max(0) if so_far is None else np.maximum(so_far, rows.max(0))
                case _:
                    weighted = rows * self._weights(mode, np.asarray(positions))[:, None]
                    row = weighted.sum(0) + (0 if so_far is None else so_far)
            self._partial[mode] = row

    def _weights(self, mode: Mode, positions: np.ndarray) -> np.ndarray:
        count = len(self._pooled)
        if mode == "weightedmean":  # In proportion to the position, counted from 1.
            return (positions + 1) / (count * (self._pooled.start + 1 + self._pooled.stop) / 2)
        return np.full(len(positions), 1 / count if mode == "mean" else count**-0.5)

    def result(self) -> np.ndarray:
        return np.concatenate([self._partial[mode] for mode in self._modes], dtype=np.float32)
