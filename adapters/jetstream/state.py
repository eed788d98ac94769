"""The decode state: a dict with MaxText's keys, whose cache is a ticket to the slots' pages."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from maxtext_vllm.adapters.jetstream.pages import Cached

type DecodeState = dict[str, Any]


class Slots:
    """Each slot's sequence. Only the newest ticket may use them."""

    def __init__(self, count: int, owner: object) -> None:
        self.streams: list[Cached | None] = [None] * count
        self.owner = owner
        self.version = 0
        self.logits: Any = None  # Each step donates them, so an older state's may be deleted.
        self._unreleased: set[int] = set()
        self._replaced_by: list[int | None] = [None] * count

    def index(self, slot: Any) -> int:
        return checked_slot(slot, len(self.streams))

    def insert(self, slot: int, stream: Cached, thread: int) -> None:
        """Puts a stream in a slot. The old one gives its pages back once nothing holds it."""
        self._replaced_by[slot] = thread if slot in self._unreleased else None
        self._unreleased.add(slot)
        self.streams[slot] = stream

    def release(self, slot: int) -> None:
        self._replaced_by[slot] = None
        self._unreleased.discard(slot)
        self.streams[slot] = None

    def release_unless_reused(self, slot: int, thread: int) -> None:
        """Empties a slot, unless another thread has already put a new stream in it.

        JetStream offers a slot to its generating thread first, and only then frees it.
        """
        if self._replaced_by[slot] in (None, thread):
            self.release(slot)
        self._replaced_by[slot] = None

    def restorer(self, slots: Iterable[int]) -> Callable[[], None]:
        """Returns a function that puts these slots and the ticket back as they are now."""
        version = self.version
        saved = {i: (self.streams[i], self._replaced_by[i], i in self._unreleased) for i in slots}

        def restore() -> None:
            self.version = version
            for slot, (stream, replaced_by, unreleased) in saved.items():
                self.streams[slot] = stream
                self._replaced_by[slot] = replaced_by
                if not unreleased:
                    self._unreleased.discard(slot)

        return restore

    def next_state(self, state: Mapping[str, Any], **changes: Any) -> DecodeState:
        self.version += 1
        lengths = [[len(stream.tokens) if stream else 0] for stream in self.streams]
        ticket = Ticket(self, self.version)
        ours = {"cache": ticket, "logits": self.logits, "next_pos": np.array(lengths, np.int32)}
        return {**state, **changes, **ours}


@dataclasses.dataclass(frozen=True)
class Ticket:
    slots: Slots
    version: int


def checked_slot(slot: Any, count: int) -> int:
    if not 0 <= (index := operator.index(slot)) < count:
        raise ValueError(
            f"slot {index} is out of range: there are {count}. See per_device_batch_size."
        )
    return index


def slots_of(state: Any, owner: object) -> Slots:
    ticket = state.get("cache") if isinstance(state, Mapping) else None
    if not isinstance(ticket, Ticket) or ticket.slots.owner is not owner:
        raise ValueError("decode_state must come from this engine's init_decode_state.")
    if ticket.version != ticket.slots.version:
        raise ValueError(
            "This decode_state was donated to an earlier insert or generate. Use the one that the "
            "call returned."
        )
    return ticket.slots
