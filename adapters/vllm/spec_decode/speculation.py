"""Decides when the drafter runs and how many tokens each request may draft, and keeps the drafts.

On an accelerator the drafter is queued right behind the target's sampler. So the device drafts
while the host takes the step's tokens and starts the next step, which reads the drafts in place.

A CPU's drafter waits for the tokens, since it would otherwise do more work on the same cores.
"""

from collections.abc import Mapping

from vllm.config import VllmConfig

from maxtext_vllm.adapters.vllm.request import Request
from maxtext_vllm.adapters.vllm.spec_decode.draft_head import HeadDrafter
from maxtext_vllm.adapters.vllm.spec_decode.draft_model import ModelDrafter
from maxtext_vllm.adapters.vllm.spec_decode.drafter import Drafter, Proposal, VerifiedStep
from maxtext_vllm.adapters.vllm.spec_decode.ngram import NgramDrafter
from maxtext_vllm.adapters.vllm.spec_decode.recurrent import StateRollback
from maxtext_vllm.runtime.batching import SequenceChunk
from maxtext_vllm.runtime.drafts import acceptance
from maxtext_vllm.runtime.model_runner import ModelRunner
from maxtext_vllm.runtime.token_slots import Verdict


class Speculation:
    """Drafts for the steps of one runner.

    Each step calls `with_drafts`, `fetch` and `after_sampling`, and then `settle` before the next.
    """

    def __init__(
        self, vllm_config: VllmConfig, executor: ModelRunner, draft: ModelRunner | None
    ) -> None:
        self._executor = executor
        self.draft = draft
        self._most = most = vllm_config.num_speculative_tokens
        self._drafter: Drafter
        if draft and draft.config.vocab.draft_head:
            self._drafter = HeadDrafter(draft, executor)
        elif draft:
            self._drafter = ModelDrafter(draft, executor.kv_cache.layout.full_group)
        else:
            self._drafter = NgramDrafter(vllm_config)
        self._states = StateRollback(executor, most) if executor.config.delta_net else None
        self._rewinds = bool(draft and draft.limits.rewinds)
        self._unsettled: VerifiedStep | None = None
        self._started_early = False  # Whether the drafter has run after that step.
        self._wanted = 0  # How many drafts vLLM wants for each request after that step.
        self._proposal = Proposal()
        self._drafts: dict[str, list[int]] = {}  # Older ones too: a request may sit out a step.

    def has_ended(self, request: Request) -> bool:
        """Returns whether the last step has ended a request. vLLM may have scheduled it again."""
        return request.ends_within(1 + self._most)

    def with_drafts(
        self, id_: str, request: Request, chunk: SequenceChunk, room: int
    ) -> tuple[SequenceChunk, list[int]]:
        """Returns what the step must compute for vLLM's chunk, and the drafts that are in that.

        `room` is how many drafts vLLM has scheduled. The list is the one that `fetch` fills in.
        """
        drafts = self._drafts.pop(id_, [])
        del drafts[room:]
        start = self._states.start(id_, chunk.start) if self._states else chunk.start
        tokens = [*request.tokens[start : chunk.start], *chunk.token_ids, *drafts]
        chunk = chunk._replace(token_ids=tokens, start=start)
        if self._states and drafts:
            self._states.save(id_, chunk)
        return chunk, drafts

    def fetch(self) -> Mapping[str, list[int]]:
        """Waits for the newest drafts, and returns them."""
        self._proposal.fetch()
        return self._proposal.drafts

    def after_sampling(self, step: VerifiedStep, wanted: int) -> None:
        """Takes a step whose tokens are still on the device, and starts the drafter if it can."""
        self._wanted = wanted
        # With several passes, the host could not tell which has a request's last accepted token.
        self._started_early = self._rewinds and len(step.outputs) <= 1
        self._unsettled = step._replace(outputs=()) if self._started_early else step
        if not self._started_early:
            return
        # These counts allow for any verdict, and `settle` cuts the drafts to fit.
        counts = {id_: self._left(step.requests[id_], len(d)) for id_, d in step.drafts.items()}
        self._propose(step._replace(verdicts=self._judge(step)), counts)

    @property
    def needs_tokens(self) -> bool:
        """Returns whether the last step's tokens must reach the host before `settle`."""
        step = self._unsettled
        return step is not None and (not self._started_early or any(step.drafts.values()))

    def settle(self) -> None:
        """Undoes the last step's rejected drafts, and leaves each request its next ones."""
        if (step := self._unsettled) is None:
            return
        self._unsettled = None
        if self._states:
            self._states.settle(step.requests, step.chunks)
        counts = {id_: self._room(id_, step.requests[id_]) for id_ in step.drafts}
        if not self._started_early:
            self._propose(step, counts)
        for id_, drafts in self._proposal.drafts.items():
            del drafts[max(counts[id_], 0) :]

    def _judge(self, step: VerifiedStep) -> dict[str, Verdict]:
        sequences = {}
        row = 0
        for id_, drafts in step.drafts.items():
            if drafts:
                sequences[id_] = row, step.requests[id_].tokens[step.starts[id_] : -1]
            row += 1 + len(drafts)
        verdicts = acceptance.judge(self._executor, list(sequences.values())) if sequences else []
        return dict(zip(sequences, verdicts, strict=True))

    def _propose(self, step: VerifiedStep, counts: Mapping[str, int]) -> None:
        """Runs the drafter. The target's `last_tokens` go to it, and come back with the drafts."""
        wanted = {id_: n for id_, count in counts.items() if (n := min(count, self._wanted)) > 0}
        if self.draft:
            self.draft.sampler.last_tokens = self._executor.sampler.last_tokens
        self._proposal = self._drafter.propose(step, wanted)
        if self.draft:
            self._executor.sampler.last_tokens = self.draft.sampler.last_tokens
        self._drafts.update(self._proposal.drafts)

    def _left(self, request: Request, unsure: int = 0) -> int:
        """Returns the most drafts that a request's length allows. A step gives one token more.

        `unsure` of its tokens are drafts that may yet be rejected.
        """
        positions = self._executor.limits.max_length - len(request.tokens)
        return int(min(positions, request.params.max_tokens - request.generated + unsure)) - 1

    def _room(self, id_: str, request: Request) -> int:
        left = 0 if self.has_ended(request) else self._left(request)
        return min(left, self._states.room(id_, request)) if self._states else left

    def forget(self, id_: str) -> None:
        self._drafts.pop(id_, None)
        self._drafter.forget(id_)
        if self._states:
            self._states.forget(id_)

    def warm_up(self) -> None:
        self._drafter.warm_up()
        if self._rewinds:
            acceptance.judge(self._executor, [])
        if self._states:
            self._states.warm_up()
