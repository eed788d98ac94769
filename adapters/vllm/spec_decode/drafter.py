"""What every way of drafting is given, and what it does."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import jax
import numpy as np

from maxtext_vllm.adapters.vllm.request import Request
from maxtext_vllm.runtime.batching import SequenceChunk
from maxtext_vllm.runtime.model_runner import PassOutput
from maxtext_vllm.runtime.sampling.sampling_ops import FAILED


class VerifiedStep(NamedTuple):
    """A step in which the target has computed `chunks`. `requests` hold the accepted tokens."""

    requests: Mapping[str, Request]
    chunks: Mapping[str, SequenceChunk]
    outputs: Sequence[PassOutput]


class Drafter(Protocol):
    def propose(self, step: VerifiedStep, counts: Mapping[str, int]) -> dict[str, list[int]]:
        """Returns up to `counts` drafts for some of the step's requests."""

    def forget(self, id_: str) -> None:
        """Drops what is kept for a request that has ended, or has lost its pages."""

    def warm_up(self) -> None: ...


class Sampled(NamedTuple):
    """One more draft for each request, in the leading rows."""

    ids: Sequence[str]
    tokens: jax.Array


def fetch_drafts(sampled: Iterable[Sampled]) -> dict[str, list[int]]:
    """Returns each request's drafts. One whose drafter's logits were not finite gets none."""
    drafts: dict[str, list[int]] = {}
    for ids, tokens in sampled:
        for id_, token in zip(ids, np.asarray(tokens).tolist(), strict=False):
            drafts.setdefault(id_, []).append(token)
    return {id_: tokens for id_, tokens in drafts.items() if FAILED not in tokens}
