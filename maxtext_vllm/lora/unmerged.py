"""A trainer's LoRA, served to every request beside the weights, as the trainer applies it.

Merged into 16 bits or fewer, a small update would be rounded away.
"""

import collections
import dataclasses
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from maxtext_vllm.lora.merging import require_exact_merge
from maxtext_vllm.lora.slots import Factors, LoraLimits, can_adapt

if TYPE_CHECKING:
    from maxtext_vllm.runtime.weights.weight_preparer import ServingSpec, WeightPreparer


@dataclasses.dataclass(frozen=True, eq=False)
class UnmergedLora:
    """A trainer's factors, on the host, and the slot that they need."""

    limits: LoraLimits
    factors: Factors


def room_for(ranks: Mapping[str, int], specs: Mapping[str, "ServingSpec"]) -> LoraLimits | None:
    """Returns a slot for as much of a LoRA as one can hold. The rest must be merged."""
    held = {p: rank for p, rank in ranks.items() if p in specs and can_adapt(p, specs[p])}
    return LoraLimits(1, held, serves_base=False) if held else None


def check_rest(adapted: Iterable[str], room: LoraLimits | None, preparer: "WeightPreparer") -> None:
    """Raises if the sampler would round the LoRA of an adapted kernel that has no room."""
    merged = set(adapted).difference(room.ranks if room else ())
    remedy = "Leave that module out of LoRA's module_path (in train-rl, lora.lora_module_path)"
    require_exact_merge(merged, preparer, remedy)


def shared_limits(named: LoraLimits | None, trainers: LoraLimits | None) -> LoraLimits | None:
    """Returns slots for a trainer's LoRA alone, and for its sum with each that requests name."""
    if not (named and trainers):
        return named or trainers
    ranks = collections.Counter(named.ranks) + collections.Counter(trainers.ranks)
    return LoraLimits(named.slots + trainers.slots, dict(ranks), serves_base=False)


def summed(adapters: Iterable[Factors]) -> Factors:
    """Returns the factors whose update is the sum of these adapters'. Their ranks add up."""
    total: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    for factors in adapters:
        for path, (a, b) in factors.items():
            held = total.get(path)
            total[path] = (
                (np.concatenate([held[0], a], -1), np.concatenate([held[1], b], -2))
                if held
                else (a, b)
            )
    return total
