"""Drafts by a smaller model, whose KV cache goes by the target's page numbers.

So vLLM's prefix hits and preemptions hold for both models.
"""

import dataclasses
import itertools
from collections.abc import Mapping

from maxtext_vllm.adapters.vllm.spec_decode.drafter import Proposal, VerifiedStep
from maxtext_vllm.runtime.batching import SequenceChunk, placeholder
from maxtext_vllm.runtime.compilation import aot
from maxtext_vllm.runtime.model_runner import ModelRunner
from maxtext_vllm.runtime.sampling.sampler import SamplingParameters


@dataclasses.dataclass
class ModelDrafter:
    """Drafts with a smaller model. `group` is the target's cache group that keeps every page."""

    executor: ModelRunner
    group: int

    def propose(self, step: VerifiedStep, counts: Mapping[str, int]) -> Proposal:
        """Returns up to `counts` drafts for each request.

        Every token that the target has computed is computed here too, for later prefix hits.
        """
        proposal = Proposal()
        if not self.executor.weights.complete:  # It sleeps, and the target has been synced.
            return proposal
        requests = step.requests
        longest = self.executor.limits.max_length
        room = {id_: min(n, longest + 1 - len(requests[id_].tokens)) for id_, n in counts.items()}
        own = {id_: self._catching_up(step, id_, id_ in counts) for id_ in step.chunks}
        ahead = 0
        while own := {id_: chunk for id_, chunk in own.items() if chunk.token_ids}:
            drafting = [id_ for id_ in own if room.get(id_, 0) > ahead]
            parameters = [step.draft_parameters(id_, ahead) for id_ in drafting]
            self._step(own, drafting, parameters, proposal)
            own = {
                id_: own[id_]._replace(
                    token_ids=proposal.drafts[id_][-1:], start=len(requests[id_].tokens) + ahead
                )
                for id_ in drafting
                if room[id_] > ahead + 1
            }
            ahead += 1
        return proposal

    def _catching_up(self, step: VerifiedStep, id_: str, drafts: bool) -> SequenceChunk:
        """Returns the chunk that brings the draft model level with the target.

        The model has computed each of its drafts but the last. While the host does not know how
        many were accepted, the chunk starts at the last accepted one, which may be computed twice.
        """
        known = step.requests[id_].tokens
        verified = step.chunks[id_]
        newest = len(known) - 1
        start = min(step.starts[id_] + len(step.drafts.get(id_, ())), newest)
        stop = newest + 1 if drafts else min(verified.start + len(verified.token_ids), newest)
        tokens = known[start : min(stop, self.executor.limits.max_length)]
        if verdict := step.verdicts.get(id_):
            pair = [placeholder(verdict.last_accepted), placeholder(verdict.new_token)]
            tokens = pair[: len(tokens)]
        return SequenceChunk(tokens, start, verified.tables[self.group], rewind=step.rewind(id_))

    def _step(
        self,
        chunks: Mapping[str, SequenceChunk],
        drafting: list[str],
        parameters: list[SamplingParameters],
        proposal: Proposal,
    ) -> None:
        """Computes the chunks, and adds a draft for each request in `drafting`."""
        lengths = (len(chunk.token_ids) for chunk in chunks.values())
        ends = dict(zip(chunks, itertools.accumulate(lengths), strict=True))
        indices = [ends[id_] - 1 for id_ in drafting]
        outputs = self.executor.forward(list(chunks.values()), indices)
        for rows, logits in self.executor.logits(outputs, indices):
            proposal.sample(self.executor, logits, drafting[rows], parameters[rows])

    def forget(self, id_: str) -> None:
        """Does nothing: only the pages are kept between steps."""

    def warm_up(self) -> None:
        aot.warm_up(self.executor)
