"""A seed for each row that a rollout samples."""

import collections
import hashlib
import secrets
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from maxtext_vllm.runtime.sampling.sampler import key_words
from maxtext_vllm.utils.call_queue import Call


class RowSeeds:
    """Gives each row a seed: one for all would make a group's samples equal and its advantages 0.

    A row's seed follows from the number of its call, and its place there. With `by_prompt` it
    follows from the prompt, and how often that has been sampled since the last sync. Then the order
    in which threads arrive decides only which of them gets which sample of their common prompt.
    """

    def __init__(self, by_prompt: bool) -> None:
        self._by_prompt = by_prompt
        self._syncs = 0
        self._counts: collections.Counter[Hashable] = collections.Counter()
        self._taken_back: dict[tuple[Hashable, int], list[int]] = {}

    def take(self, call: Call | None, seed: Any, rows: Sequence[Sequence[int]]) -> list[int]:
        """Returns a seed for each row. With no `call`, the seeds are never taken back."""
        words = [secrets.randbits(64)] if seed is None else key_words(seed)
        if not self._by_prompt:
            return _draw([self._number(call, "call"), *words], len(rows))
        seeds = []
        for row in rows:
            prompt = int.from_bytes(hashlib.sha256(np.array(row, np.int64).tobytes()).digest()[:16])
            number = self._number(call, (self._syncs, prompt))
            seeds += _draw([self._syncs, number, prompt, *words], 1)
        return seeds

    def count_sync(self) -> None:
        if self._by_prompt:
            self._syncs += 1
            self._counts.clear()
            self._taken_back.clear()

    def _number(self, call: Call | None, key: Hashable) -> int:
        """Returns the next number for `key`.

        If the call is taken back, its number waits for that thread to repeat it.
        """
        if call and (waiting := self._taken_back.get((key, call.thread))):
            number = waiting.pop()
        else:
            number = self._counts[key]
            self._counts[key] += 1
        if call:
            call.on_undo(self._take_back, key, call.thread, number)
        return number

    def _take_back(self, key: Hashable, thread: int, number: int) -> None:
        self._taken_back.setdefault((key, thread), []).append(number)


def _draw(entropy: list[int], count: int) -> list[int]:
    return list(np.random.default_rng(entropy).integers(2**63, size=count).tolist())
