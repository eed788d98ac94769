"""Drafts by a smaller model, whose KV cache goes by the target's page numbers.

So vLLM's prefix hits and preemptions hold for both models.
"""

import dataclasses
import itertools
from collections.abc import Mapping

from maxtext_vllm.adapters.vllm.request import Request
from maxtext_vllm.adapters.vllm.spec_decode.drafter import Sampled, VerifiedStep, fetch_drafts
from maxtext_vllm.runtime.batching import SequenceChunk, placeholder
from maxtext_vllm.runtime.compilation import aot
from maxtext_vllm.runtime.model_runner import ModelRunner
from maxtext_vllm.runtime.sampling.sampler import SamplingParameters


@dataclasses.dataclass
class ModelDrafter:
    """Drafts with a smaller model. `group` is the target's cache group that keeps every page."""

    executor: ModelRunner
    group: int
    _computed: dict[str, int] = dataclasses.field(default_factory=dict)  # Drafts included.

    def propose(self, step: VerifiedStep, counts: Mapping[str, int]) -> dict[str, list[int]]:
        """Returns up to `counts` drafts for each request.

        Every token that the target has computed is computed here too, for later prefix hits.
        """
        if not self.executor.weights.complete:  # It sleeps, and the target has been synced.
            return {}
        requests = step.requests
        longest = self.executor.limits.max_length
        room = {id_: min(n, longest + 1 - len(requests[id_].tokens)) for id_, n in counts.items()}
        own = {
            id_: self._catching_up(id_, requests[id_], c, id_ in counts)
            for id_, c in step.chunks.items()
        }
        steps: list[list[Sampled]] = []
        while own := {id_: chunk for id_, chunk in own.items() if chunk.token_ids}:
            drafting = [id_ for id_ in own if room.get(id_, 0) > len(steps)]
            parameters = [requests[id_].draft_parameters(len(steps)) for id_ in drafting]
            steps.append(self._step(own, drafting, parameters))
            own = {
                id_: SequenceChunk([placeholder(row)], self._computed[id_], own[id_].pages)
                for row, id_ in enumerate(drafting)
                if room[id_] > len(steps)
            }
        return fetch_drafts(itertools.chain(*steps))

    def _catching_up(
        self, id_: str, request: Request, verified: SequenceChunk, drafts: bool
    ) -> SequenceChunk:
        """Returns the chunk that brings the draft model level with the target.

        It starts at the first token that differs from what was drafted, or that has not been seen.
        """
        settled = len(request.tokens) - 1
        start = min(self._computed.get(id_, verified.start), settled)
        stop = settled + 1 if drafts else min(verified.start + len(verified.token_ids), settled)
        self._computed[id_] = start
        tokens = request.tokens[start : min(stop, self.executor.limits.max_length)]
        return SequenceChunk(tokens, start, verified.tables[self.group])

    def _step(
        self,
        chunks: Mapping[str, SequenceChunk],
        drafting: list[str],
        parameters: list[SamplingParameters],
    ) -> list[Sampled]:
        """Computes the chunks, and samples a token for each request in `drafting`.

        The new tokens stay on the device, where the next step reads them.
        """
        last = {}
        end = 0
        for id_, chunk in chunks.items():
            end += len(chunk.token_ids)
            last[id_] = end - 1
            self._computed[id_] = chunk.start + len(chunk.token_ids)
        indices = [last[id_] for id_ in drafting]
        outputs = self.executor.forward(list(chunks.values()), indices)
        blocks = []
        for rows, logits in self.executor.logits(outputs, indices):
            sampled = self.executor.sampler.sample(logits, parameters[rows], offset=rows.start)
            blocks.append(Sampled(drafting[rows], sampled.tokens))
        return blocks

    def forget(self, id_: str) -> None:
        self._computed.pop(id_, None)

    def warm_up(self) -> None:
        aot.warm_up(self.executor)
