"""What every way of drafting is given, and what it does."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import jax
import numpy as np

from maxtext_vllm.adapters.vllm.request import Request
from maxtext_vllm.runtime.batching import SequenceChunk, placeholder
from maxtext_vllm.runtime.model_runner import ModelRunner, PassOutput
from maxtext_vllm.runtime.sampling.sampler import SamplingParameters
from maxtext_vllm.runtime.sampling.sampling_ops import Logits
from maxtext_vllm.runtime.token_slots import NO_SLOT, Verdict


class VerifiedStep(NamedTuple):
    """A step in which the target has computed `chunks`, and has checked `drafts`.

    `starts` are the positions at which the requests went on. `drafts` has a key for each that was
    sampled, in the order of their rows.

    A request holds its accepted tokens, of which the last may be a placeholder. But one that has a
    verdict still holds all its drafts, since only the device knows how many were rejected.
    """

    requests: Mapping[str, Request]
    starts: Mapping[str, int]
    chunks: Mapping[str, SequenceChunk]
    drafts: Mapping[str, Sequence[int]]
    outputs: Sequence[PassOutput]
    verdicts: Mapping[str, Verdict] = {}

    def rewind(self, id_: str) -> int:
        """Returns the slot that says how many tokens too many a request holds."""
        return self.verdicts[id_].rejected if id_ in self.verdicts else NO_SLOT

    def draft_parameters(self, id_: str, ahead: int) -> SamplingParameters:
        return self.requests[id_].draft_parameters(ahead)._replace(rewind=self.rewind(id_))


class Proposal:
    """Each request's drafts. Those sampled on the device are placeholders until `fetch`."""

    def __init__(self, drafts: dict[str, list[int]] | None = None) -> None:
        self.drafts = drafts or {}
        self._count = 0
        self._on_device: list[tuple[range, jax.Array]] = []

    def sample(
        self,
        runner: ModelRunner,
        logits: Logits,
        ids: Sequence[str],
        parameters: Sequence[SamplingParameters],
    ) -> None:
        """Samples one more draft for each of `ids`, and does not wait for it."""
        first = runner.limits.token_slots.first_draft + self._count
        slots = range(first, first + len(ids))
        tokens = runner.sampler.sample(logits, parameters, offset=first).tokens
        self._on_device.append((slots, tokens))
        self._count += len(ids)
        for id_, slot in zip(ids, slots, strict=True):
            self.drafts.setdefault(id_, []).append(placeholder(slot))

    def fetch(self) -> None:
        """Waits for the drafter, and puts each draft in its placeholder's place.

        Where the drafter's logits were not finite the draft is token 0, as it is on the device.
        """
        if not self._on_device:
            return
        found: dict[int, int] = {}
        for slots, tokens in self._on_device:
            found.update(zip(slots, np.maximum(np.asarray(tokens), 0).tolist(), strict=False))
        self._on_device = []
        for own in self.drafts.values():
            own[:] = [found[placeholder(token)] for token in own]


class Drafter(Protocol):
    def propose(self, step: VerifiedStep, counts: Mapping[str, int]) -> Proposal:
        """Returns up to `counts` drafts for some of the step's requests."""

    def forget(self, id_: str) -> None:
        """Drops what is kept for a request that has ended, or has lost its pages."""

    def warm_up(self) -> None: ...
