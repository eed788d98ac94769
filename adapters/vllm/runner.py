"""Carries out what vLLM's scheduler decides: update, run, sample."""

import collections
import itertools

import numpy as np
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput

from maxtext_vllm.adapters.vllm.cache_groups import PageLists
from maxtext_vllm.adapters.vllm.outputs import PromptScores, SampledBlock, StepOutput, columns
from maxtext_vllm.adapters.vllm.request import Request
from maxtext_vllm.compat.ambient_mesh import no_ambient_mesh
from maxtext_vllm.runtime import aot
from maxtext_vllm.runtime.batching import SequenceChunk, padded
from maxtext_vllm.runtime.model_runner import ModelRunner, PassOutput
from maxtext_vllm.runtime.sampler import mask_words
from maxtext_vllm.runtime.sampling_ops import Logits, apply_temperature


class Runner:
    """Under async scheduling a step starts before the last one's tokens have reached the host.

    Until then a request holds a placeholder, and the device puts the token in its place.
    """

    page_lists: PageLists  # Once vLLM has laid out the KV cache.

    def __init__(self, vllm_config: VllmConfig, core: ModelRunner) -> None:
        self.model_config = vllm_config.model_config
        self.core = core
        self._vocab_size = core.config.vocab.size
        self._reasoning = vllm_config.reasoning_config
        # Replicas are all given one seed.
        replica = vllm_config.parallel_config.data_parallel_index
        self._seeds = np.random.default_rng([self.model_config.seed % 2**64, replica])
        self.prompt_temperature = 1.0  # vLLM scores a prompt at 1; a trainer may not.
        self._requests: dict[str, Request] = {}
        self._prompts: dict[str, PromptScores] = {}
        self._started: tuple[dict[str, SequenceChunk], dict[str, int], list[PassOutput]] | None
        self._started = None
        self._in_flight: collections.deque[StepOutput] = collections.deque()

    @no_ambient_mesh()
    def warm_up(self) -> None:
        aot.warm_up(self.core)

    @no_ambient_mesh()
    def execute(self, scheduled: SchedulerOutput) -> bool:
        """Starts the step, if it has any tokens."""
        # The device keeps only the newest tokens. A resumed request's are replaced.
        self._receive_tokens(leave=0 if scheduled.scheduled_cached_reqs.resumed_req_ids else 1)
        starts = self._update(scheduled)
        chunks = {}
        logits_indices = {}
        end = 0
        for id_, count in scheduled.num_scheduled_tokens.items():
            request = self._requests[id_]
            start = starts[id_]
            assert start + count <= len(request.tokens), "scheduled past the request's last token"
            chunks[id_] = SequenceChunk(request.tokens[start : start + count], start, request.pages)
            end += count
            # After a preemption a request recomputes its output, so the prompt's end is not enough.
            if start + count == len(request.tokens):
                logits_indices[id_] = end - 1
        if chunks:
            outputs = self.core.forward(list(chunks.values()), list(logits_indices.values()))
            self._started = chunks, logits_indices, outputs
        return bool(chunks)

    def _receive_tokens(self, leave: int) -> None:
        """Waits for all but the newest `leave` steps."""
        while len(self._in_flight) > leave:
            self._in_flight.popleft().get_output()

    def _update(self, scheduled: SchedulerOutput) -> dict[str, int]:
        """Gives the position at which each scheduled request goes on."""
        # New pages need no zeroing, since nothing is read before it is written.
        assert not scheduled.kv_cache_block_copies, "a prefix hit ends within a page"
        for id_ in scheduled.finished_req_ids:  # An aborted request may never have been here.
            self._requests.pop(id_, None)
            self._prompts.pop(id_, None)
        starts = {}
        for new in scheduled.scheduled_new_reqs:
            params = new.sampling_params
            seed = int(self._seeds.integers(2**63)) if params.seed is None else int(params.seed)
            self._requests[new.req_id] = Request(
                params,
                [*new.prompt_token_ids],
                self.page_lists.empty(),
                seed,
                self._vocab_size,
                self._reasoning,
            )
            self.page_lists.extend(self._requests[new.req_id].pages, new.block_ids)
            starts[new.req_id] = new.num_computed_tokens
            self._expect_prompt_scores(new.req_id)
        known = scheduled.scheduled_cached_reqs
        for id_, pages, start in zip(
            known.req_ids, known.new_block_ids, known.num_computed_tokens, strict=True
        ):
            request = self._requests[id_]
            starts[id_] = start
            if id_ in known.resumed_req_ids:
                request.resume(known.all_token_ids.get(id_, request.tokens))
                self._expect_prompt_scores(id_)
            if pages:
                self.page_lists.extend(request.pages, pages)
        return starts

    def _expect_prompt_scores(self, id_: str) -> None:
        """They go out with the first token. A reset of the prefix cache may have dropped both."""
        request = self._requests[id_]
        if request.params.prompt_logprobs is not None and not request.generated:
            self._prompts[id_] = PromptScores(request)

    @no_ambient_mesh()
    def sample(self, grammar: GrammarOutput | None) -> StepOutput:
        assert self._started is not None
        chunks, logits_indices, outputs = self._started
        self._started = None
        if not self._prompts.keys().isdisjoint(chunks):
            self._score_prompts(chunks, outputs)
        ready = list(logits_indices)
        if any(self._requests[id_].reads_its_output for id_ in ready):
            self._receive_tokens(leave=0)
        masks = self._grammar_masks(grammar)
        blocks = [
            self._sample_block(ready[rows], rows.start, logits, masks)
            for rows, logits in self.core.logits(outputs, list(logits_indices.values()))
        ]
        prompts = {id_: self._prompts.pop(id_) for id_ in ready if id_ in self._prompts}
        output = StepOutput({id_: self._requests[id_] for id_ in chunks}, blocks, prompts)
        self._in_flight.append(output)
        return output

    def _grammar_masks(self, grammar: GrammarOutput | None) -> dict[str, np.ndarray]:
        if grammar is None:
            return {}
        masks = grammar.grammar_bitmask.view(np.uint32)[:, : mask_words(self._vocab_size)]
        masks = np.pad(masks, ((0, 0), (0, mask_words(self._vocab_size) - masks.shape[1])))
        return dict(zip(grammar.structured_output_request_ids, masks, strict=False))

    def _sample_block(
        self, ids: list[str], offset: int, logits: Logits, masks: dict[str, np.ndarray]
    ) -> SampledBlock:
        requests = [self._requests[id_] for id_ in ids]
        scored = [r.params for r in requests if r.params.num_logprobs is not None]
        widths = (
            0 if p.logprob_token_ids else columns(p.logprobs, self._vocab_size) for p in scored
        )
        pairs = zip(ids, requests, strict=True)
        rows = {id_: request.sampling_parameters(masks.get(id_)) for id_, request in pairs}
        tokens, scores, values = self.core.sampler.sample(
            logits,
            list(rows.values()),
            num_logprobs=max(widths, default=None),
            keep_values=any(params.logprob_token_ids for params in scored),
            offset=offset,
        )
        positions = [request.expect_token(row) for row, request in enumerate(requests, offset)]
        stuck = {
            id_ for id_, row in rows.items() if row.allowed is not None and not row.allowed.any()
        }
        return SampledBlock(ids, positions, tokens, scores, values, stuck)

    def _score_prompts(self, chunks: dict[str, SequenceChunk], outputs: list[PassOutput]) -> None:
        offsets = itertools.accumulate((len(c.token_ids) for c in chunks.values()), initial=0)
        for (id_, chunk), offset in zip(chunks.items(), offsets, strict=False):
            if id_ in self._prompts:
                self._score_prompt(id_, chunk, outputs, offset)

    def _score_prompt(
        self, id_: str, chunk: SequenceChunk, outputs: list[PassOutput], offset: int
    ) -> None:
        request = self._requests[id_]
        scores = self._prompts[id_]
        following = request.tokens[chunk.start + 1 : request.prompt_length][: len(chunk.token_ids)]
        for rows, logits in self.core.logits(outputs, range(offset, offset + len(following))):
            if self.prompt_temperature != 1:
                temperatures = np.full(len(logits), self.prompt_temperature, np.float32)
                logits = apply_temperature(logits, temperatures)
            targets = padded(following[rows], len(logits))
            block = self.core.sampler.score(logits, targets, scores.best)
            scores.add(slice(chunk.start + rows.start, chunk.start + rows.stop), block)
