"""Carries out what vLLM's scheduler decides: update, run, sample."""

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import GrammarOutput, NewRequestData, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import DraftTokenIds

from maxtext_vllm.adapters.vllm.media.features import Media, prompt_tokens
from maxtext_vllm.adapters.vllm.request import Request
from maxtext_vllm.adapters.vllm.spec_decode.drafter import VerifiedStep
from maxtext_vllm.adapters.vllm.spec_decode.speculation import Speculation
from maxtext_vllm.adapters.vllm.worker.cache_groups import PageLists
from maxtext_vllm.adapters.vllm.worker.lora import slots_for
from maxtext_vllm.adapters.vllm.worker.outputs import (
    NO_WEIGHTS,
    PromptScores,
    SampledBlock,
    StepOutput,
    columns,
)
from maxtext_vllm.adapters.vllm.worker.request_states import Pages, update_states
from maxtext_vllm.adapters.vllm.worker.routed_experts import RoutedExperts
from maxtext_vllm.compat.jax.ambient_mesh import no_ambient_mesh
from maxtext_vllm.lora.unmerged import UnmergedLora
from maxtext_vllm.model.vision.frames import Frame
from maxtext_vllm.runtime.batching import SequenceChunk, padded
from maxtext_vllm.runtime.compilation import aot
from maxtext_vllm.runtime.model_runner import ModelRunner, PassOutput
from maxtext_vllm.runtime.sampling.sampler import SamplingParameters, mask_words
from maxtext_vllm.runtime.sampling.sampling_ops import Logits, apply_temperature


class _Started(NamedTuple):
    """A step whose forward pass has started.

    `requests` are all that were scheduled. One that has failed or ended has no chunk. `drafts` has
    a key for each request that is to be sampled.
    """

    scheduled: SchedulerOutput
    requests: dict[str, Request]
    starts: dict[str, int]
    chunks: dict[str, SequenceChunk]
    drafts: dict[str, list[int]]
    logits_indices: list[int]
    outputs: list[PassOutput]


class _Row(NamedTuple):
    request_id: str
    position: int
    parameters: SamplingParameters


def _with_masked_drafts(step: _Started, grammar: GrammarOutput) -> _Started:
    """Returns the step with only the drafts that a grammar allows. No mask follows the others."""
    ids = grammar.structured_output_request_ids
    allowed = dict(zip(ids, grammar.num_acceptable_drafts, strict=True))
    drafts = {id_: own[: allowed.get(id_)] for id_, own in step.drafts.items()}
    indices: list[int] = []
    first = 0
    for id_, own in step.drafts.items():
        indices += step.logits_indices[first : first + 1 + len(drafts[id_])]
        first += 1 + len(own)
    return step._replace(drafts=drafts, logits_indices=indices)


class MaxTextModelRunner:
    """Runs the steps that vLLM schedules, and keeps each request's state.

    Under async scheduling a step starts before the last one's tokens have reached the host. Until
    then a request holds a placeholder, and the device puts the token in its place.

    A step that follows one with drafts waits for its tokens, which say where each request goes on.
    The device is drafting meanwhile, and it is the new drafts that are placeholders.
    """

    def __init__(
        self, vllm_config: VllmConfig, executor: ModelRunner, speculation: Speculation | None
    ) -> None:
        self.speculation = speculation
        self.model_config = vllm_config.model_config
        self.executor = executor
        self._vocab_size = executor.config.vocab.size
        self._reasoning = vllm_config.reasoning_config
        # Replicas are all given one seed.
        replica = vllm_config.parallel_config.data_parallel_index
        self._seeds = np.random.default_rng([self.model_config.seed % 2**64, replica])
        self.prompt_temperature = 1.0  # vLLM scores a prompt at 1; a trainer may not.
        self.actors_lora: UnmergedLora | None = None  # Every request gets it.
        self._requests: dict[str, Request] = {}
        self._prompts: dict[str, PromptScores] = {}
        self._started: _Started | None = None
        self._in_flight: collections.deque[StepOutput] = collections.deque()

    def initialize_kv_cache(self, kv_cache_config: KVCacheConfig) -> None:
        """Sets up what depends on the KV cache. Call it once that has been allocated."""
        self.page_lists = PageLists(self.executor, kv_cache_config)
        returns_experts = self.executor.limits.returns_experts
        self.routed_experts = RoutedExperts(self.executor) if returns_experts else None

    @no_ambient_mesh()
    def warm_up(self) -> None:
        aot.warm_up(self.executor)
        if self.speculation:
            self.speculation.warm_up()
        self._copy_pages([(0, 0)])

    @no_ambient_mesh()
    def execute_model(
        self, scheduled: SchedulerOutput, before_forward: Callable[[], None] | None
    ) -> bool:
        """Starts the step if it has any tokens, and returns whether it did.

        `before_forward` sees the pages as the step's tokens will.
        """
        # The device keeps only the newest tokens. A resumed request's are replaced.
        self._receive_tokens(leave=0 if scheduled.scheduled_cached_reqs.resumed_req_ids else 1)
        self._settle_drafts()
        starts = self._update_states(scheduled)
        if scheduled.kv_cache_block_copies:
            self._copy_pages(scheduled.kv_cache_block_copies)
        if before_forward:
            before_forward()
        requests = {id_: self._requests[id_] for id_ in scheduled.num_scheduled_tokens}
        if not self.executor.weights.complete:
            for request in requests.values():
                request.failure = NO_WEIGHTS
        running = {id_: request for id_, request in requests.items() if self._can_run(request)}
        named = {id_: request.adapter for id_, request in running.items()}
        slots = slots_for(self.executor, named, self.actors_lora)
        chunks = {}
        drafts = {}
        indices: list[int] = []
        end = 0
        for id_, request in running.items():
            room = len(scheduled.scheduled_spec_decode_tokens.get(id_, ()))
            if self.speculation:  # vLLM takes the drafts of a step in flight to be accepted.
                starts[id_] = min(starts[id_], len(request.tokens) - 1)
            start = starts[id_]
            stop = start + scheduled.num_scheduled_tokens[id_] - room
            assert stop <= len(request.tokens), "scheduled past the request's last token"
            slot = slots.get(id_, -1)
            spans = request.media.spans if request.media else None
            tokens = request.tokens[start:stop]
            chunk = SequenceChunk(tokens, start, request.pages, slot, spans=spans)
            own_drafts: list[int] = []
            if self.speculation:
                chunk, own_drafts = self.speculation.with_drafts(id_, request, chunk, room)
            chunks[id_] = chunk
            end += len(chunk.token_ids)
            # After a preemption a request recomputes its output, so the prompt's end is not enough.
            if stop == len(request.tokens):
                drafts[id_] = own_drafts
                indices += range(end - 1 - len(own_drafts), end)
        if self.executor.tower:
            self._encode(scheduled.free_encoder_mm_hashes, chunks)
        if requests:
            outputs = self.executor.forward(list(chunks.values()), indices)
            self._started = _Started(scheduled, requests, starts, chunks, drafts, indices, outputs)
        return bool(requests)

    def _encode(self, freed: Iterable[str], chunks: dict[str, SequenceChunk]) -> None:
        """Encodes the images that the chunks have a part of, unless they are in the cache.

        vLLM's list of those is not used: it counts one as encoded even if its request then failed.
        """
        tower, cache = self.executor.tower, self.executor.encoder_cache
        assert tower and cache is not None
        for key in freed:
            cache.drop(key)
        needed: dict[Hashable, list[Frame]] = {}
        for id_, chunk in chunks.items():
            if media := self._requests[id_].media:
                spans = media.spans.within(chunk.start, chunk.start + len(chunk.token_ids))
                needed |= {span.source: media.frames[span.source] for span in spans if span.grid}
        tower.encode(cache, needed)

    def _can_run(self, request: Request) -> bool:
        return not (request.failure or (self.speculation and self.speculation.has_ended(request)))

    def _copy_pages(self, copies: Sequence[tuple[int, int]]) -> None:
        self.executor.kv_cache.copy_pages(copies)
        if self.speculation and self.speculation.draft:
            self.speculation.draft.kv_cache.copy_pages(copies)

    @no_ambient_mesh()
    def take_drafts(self) -> DraftTokenIds | None:
        """Waits for the drafts of the step that is to be sampled next, and returns them.

        Under async scheduling that step has started, and vLLM asks only for the sake of grammars.
        """
        if not self.speculation:
            return None
        self._settle_drafts()
        newest = self.speculation.fetch()
        drafts = self._started.drafts if self._started else newest
        return DraftTokenIds(list(drafts), [list(own) for own in drafts.values()])

    @no_ambient_mesh()
    def finish_steps(self) -> None:
        """Waits for the steps that have started, so that they hold no memory on the device."""
        with jax.transfer_guard("allow"):  # Tunix frees the KV cache within its guarded sync.
            self._receive_tokens(leave=0)
            if self.speculation:
                self.speculation.settle()
                self.speculation.fetch()

    def _settle_drafts(self) -> None:
        if self.speculation:
            if self.speculation.needs_tokens:
                self._receive_tokens(leave=0)
            self.speculation.settle()

    def _receive_tokens(self, leave: int) -> None:
        """Waits for all but the newest `leave` steps."""
        while len(self._in_flight) > leave:
            self._in_flight.popleft().get_output()

    def _update_states(self, scheduled: SchedulerOutput) -> dict[str, int]:
        """Returns the position at which each scheduled request goes on."""
        starts = update_states(self._requests, scheduled, self.page_lists, self._new_request)
        known = scheduled.scheduled_cached_reqs
        for id_ in scheduled.finished_req_ids:
            self._prompts.pop(id_, None)
        starting = [*(new.req_id for new in scheduled.scheduled_new_reqs), *known.resumed_req_ids]
        self._forget_drafts([*scheduled.finished_req_ids, *starting])
        for id_ in known.resumed_req_ids:
            request = self._requests[id_]
            request.resume(known.all_token_ids.get(id_, request.tokens))
        for id_ in starting:
            self._expect_prompt_scores(id_)
        return starts

    def _new_request(self, new: NewRequestData, pages: Pages) -> Request:
        params = new.sampling_params
        return Request(
            params,
            prompt_tokens(new),
            pages,
            int(self._seeds.integers(2**63)) if params.seed is None else int(params.seed),
            self._vocab_size,
            self._reasoning,
            adapter=new.lora_request and new.lora_request.adapter,
            failure=new.lora_request and new.lora_request.failure,
            media=Media.of(new, self.executor.limits.media),
        )

    def _forget_drafts(self, ids: Iterable[str]) -> None:
        if self.speculation:
            for id_ in ids:
                self.speculation.forget(id_)

    def _expect_prompt_scores(self, id_: str) -> None:
        """Starts gathering a prompt's log-probabilities, if they are asked for and still due.

        They go out with the first token. A reset of the prefix cache may have dropped both.
        """
        request = self._requests[id_]
        if request.params.prompt_logprobs is not None and not request.generated:
            self._prompts[id_] = PromptScores(request)

    @no_ambient_mesh()
    def sample_tokens(self, grammar: GrammarOutput | None) -> StepOutput:
        step = self._started
        assert step is not None
        self._started = None
        if not self._prompts.keys().isdisjoint(step.chunks):
            self._score_prompts(step.chunks, step.outputs)
        if self.speculation or any(step.requests[id_].reads_its_output for id_ in step.drafts):
            self._receive_tokens(leave=0)
        if self.speculation:
            self.speculation.fetch()
            step = _with_masked_drafts(step, grammar) if grammar else step
        experts = None
        if self.routed_experts:
            firsts = {id_: len(step.requests[id_].tokens) for id_ in step.drafts}
            copies = step.scheduled.kv_cache_block_copies or ()
            arguments = copies, step.chunks, step.outputs, step.requests, firsts
            experts = functools.partial(self.routed_experts.of_step, *arguments)
        rows = self._rows(step, self._grammar_masks(grammar, step.scheduled))
        blocks = [
            self._sample_block(rows[block], block.start, logits)
            for block, logits in self.executor.logits(step.outputs, step.logits_indices)
        ]
        prompts = {id_: self._prompts.pop(id_) for id_ in step.drafts if id_ in self._prompts}
        checked = {id_: len(drafts) for id_, drafts in step.drafts.items() if drafts}
        output = StepOutput(step.requests, blocks, prompts, checked, experts)
        self._in_flight.append(output)
        if self.speculation:
            done = VerifiedStep(step.requests, step.starts, step.chunks, step.drafts, step.outputs)
            self.speculation.after_sampling(done, step.scheduled.num_spec_tokens_to_schedule)
        return output

    def _grammar_masks(
        self, grammar: GrammarOutput | None, scheduled: SchedulerOutput
    ) -> dict[str, list[np.ndarray]]:
        """Returns each structured request's masks: one for each of its drafts, and one more."""
        if grammar is None:
            return {}
        masks = grammar.grammar_bitmask.view(np.uint32)[:, : mask_words(self._vocab_size)]
        rows = iter(np.pad(masks, ((0, 0), (0, mask_words(self._vocab_size) - masks.shape[1]))))
        drafts = scheduled.scheduled_spec_decode_tokens
        return {
            id_: list(itertools.islice(rows, 1 + len(drafts.get(id_, ()))))
            for id_ in grammar.structured_output_request_ids
        }

    def _rows(self, step: _Started, masks: dict[str, list[np.ndarray]]) -> list[_Row]:
        rows: list[_Row] = []
        for id_, drafts in step.drafts.items():
            request = step.requests[id_]
            first = len(request.tokens)
            own_masks = masks.get(id_) or itertools.repeat(None)
            parameters = request.expect_tokens(drafts, own_masks, len(rows) + len(drafts))
            rows += [_Row(id_, at, each) for at, each in enumerate(parameters, first)]
        return rows

    def _sample_block(self, rows: list[_Row], offset: int, logits: Logits) -> SampledBlock:
        ids, positions, parameters = map(list, zip(*rows, strict=True))
        options = (self._requests[id_].params for id_ in ids)
        scored = [params for params in options if params.num_logprobs is not None]
        widths = (
            0 if p.logprob_token_ids else columns(p.logprobs, self._vocab_size) for p in scored
        )
        tokens, scores, values = self.executor.sampler.sample(
            logits,
            parameters,
            num_logprobs=max(widths, default=None),
            keep_values=any(params.logprob_token_ids for params in scored),
            offset=offset,
        )
        if values is not None:
            named = [self._requests[id_].params.logprob_token_ids or () for id_ in ids]
            values = self.executor.sampler.pick(values, named)
        masks = (each.allowed for each in parameters)
        stuck = {row for row, mask in enumerate(masks) if mask is not None and not mask.any()}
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
        for rows, logits in self.executor.logits(outputs, range(offset, offset + len(following))):
            if self.prompt_temperature != 1:
                temperatures = np.full(len(logits), self.prompt_temperature, np.float32)
                logits = apply_temperature(logits, temperatures)
            targets = padded(following[rows], len(logits))
            block = self.executor.sampler.score(logits, targets, scores.best)
            scores.add(slice(chunk.start + rows.start, chunk.start + rows.stop), block)
