"""Drafts what followed the last few tokens where they stood before, by vLLM's own search."""

from collections.abc import Mapping

import numpy as np
from vllm.config import VllmConfig
from vllm.v1.spec_decode.ngram_proposer import NgramProposer

from maxtext_vllm.adapters.vllm.spec_decode.drafter import Proposal, VerifiedStep


class NgramDrafter:
    def __init__(self, vllm_config: VllmConfig) -> None:
        self._proposer = NgramProposer(vllm_config)
        self._tokens: dict[str, np.ndarray] = {}

    def propose(self, step: VerifiedStep, counts: Mapping[str, int]) -> Proposal:
        drafts = {id_: self._follow(id_, step.requests[id_].tokens, n) for id_, n in counts.items()}
        return Proposal(drafts)

    def _follow(self, id_: str, tokens: list[int], count: int) -> list[int]:
        known = self._tokens.get(id_, np.zeros(0, np.int32))
        self._tokens[id_] = row = np.append(known, np.array(tokens[len(known) :], np.int32))
        lengths = np.array([len(row)], np.int32)
        (drafts,) = self._proposer.propose(count, [tokens[-1:]], lengths, row[None])
        return list(drafts)

    def forget(self, id_: str) -> None:
        self._tokens.pop(id_, None)

    def warm_up(self) -> None:
        self._follow("", [0, 0], 1)
        self.forget("")
