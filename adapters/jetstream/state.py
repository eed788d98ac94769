"""The decode state: a dict with MaxText's keys, whose cache is a ticket to the slots' pages."""

import dataclasses
import operator
from collections.abc import Mapping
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

    def index(self, slot: Any) -> int:
        return checked_slot(slot, len(self.streams))

    def put(self, slot: int, stream: Cached | None) -> None:
        old = self.streams[slot]
        self.streams[slot] = stream
        if old:
            old.release()

    def next_state(self, state: Mapping[str, Any], **changes: Any) -> DecodeState:
        self.version += 1
        lengths = [[len(stream.tokens) if stream else 0] for stream in self.streams]
        ticket = Ticket(self, self.version)
        return {**state, **changes, "cache": ticket, "next_pos": np.array(lengths, np.int32)}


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
