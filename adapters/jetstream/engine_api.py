"""The values that JetStream's engine interface passes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from flax import struct

# JetStream's names for what it leaves opaque.
DecodeState = Params = Prefix = PRNGKeyType = Any


@struct.dataclass
class ExistingPrefix:
    """An earlier prefill to go on from: its `prefix["cache"]`, and the tokens to keep of it."""

    cache: Any
    common_prefix_tokens: Any


@struct.dataclass
class SlotData:
    tokens: np.ndarray
    valid: np.ndarray
    lengths: np.ndarray
    log_prob: np.ndarray | None = None


@struct.dataclass
class ResultTokens:
    """A step's results, with a row for each sample. The `_idx` fields are ranges of columns."""

    data: np.ndarray
    tokens_idx: tuple[int, int] = struct.field(pytree_node=False, default=(0, 1))
    valid_idx: tuple[int, int] = struct.field(pytree_node=False, default=(1, 2))
    length_idx: tuple[int, int] = struct.field(pytree_node=False, default=(2, 3))
    samples_per_slot: int = struct.field(pytree_node=False, default=1)
    log_prob: np.ndarray | None = None

    def copy_to_host_async(self) -> None:
        """Does nothing: the engine's results are on the host already."""

    def convert_to_numpy(self) -> "ResultTokens":
        columns = self.tokens_idx, self.valid_idx, self.length_idx
        return ResultTokens(np.array(self.data), *columns, self.samples_per_slot, self.log_prob)

    def get_result_at_slot(self, slot: int) -> SlotData:
        count = self.samples_per_slot
        if not 0 <= slot < len(self.data) // count:
            raise ValueError(
                f"slot {slot} is out of range: these are of {len(self.data) // count}."
            )
        return self.get_result_at_slots(range(slot * count, (slot + 1) * count))

    def get_result_at_slots(self, slots: Sequence[int]) -> SlotData:
        index = np.asarray(slots)
        rows = self.data[index]
        return SlotData(
            tokens=rows[:, slice(*self.tokens_idx)],
            valid=rows[:, slice(*self.valid_idx)],
            lengths=rows[:, self.length_idx[0]],
            log_prob=None if self.log_prob is None else self.log_prob[index],
        )
