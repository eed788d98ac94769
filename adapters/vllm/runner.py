"""Carries out what vLLM's scheduler decides: update, run, sample."""

import itertools

import numpy as np
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput

from maxtext_vllm.adapters.vllm.outputs import PromptScores, SampledBlock, StepOutput, columns
from maxtext_vllm.adapters.vllm.request import Request
from maxtext_vllm.runtime.batching import Run
from maxtext_vllm.runtime.sampler import Scorer, mask_words, sample
from maxtext_vllm.runtime.sampling_ops import Logits, heat
from maxtext_vllm.runtime.step import Hidden, Runtime
from maxtext_vllm.sharding import no_ambient_mesh


class Runner:
    def __init__(self, vllm_config: VllmConfig, runtime: Runtime) -> None:
        self.model_config, self.runtime = vllm_config.model_config, runtime
        self._vocab_size = runtime.config.vocab.size
        mode = self.model_config.logprobs_mode
        most = columns(self.model_config.max_logprobs, self._vocab_size)
        self._scorer = Scorer(most, normalize=mode.endswith("logprobs"))
        self._scores_processed = mode.startswith("processed")
        # Replicas are all given one seed.
        replica = vllm_config.parallel_config.data_parallel_index
        self._seeds = np.random.default_rng([self.model_config.seed % 2**64, replica])
        self.prompt_temperature = 1.0  # vLLM scores a prompt at 1; a trainer may not.
        self._requests: dict[str, Request] = {}
        self._prompts: dict[str, PromptScores] = {}
        self._started: tuple[dict[str, Run], Hidden] | None = None
        self._last: StepOutput | None = None

    @no_ambient_mesh()
    def warm_up(self) -> None:
        for logits in self.runtime.warm_up():
            self._scorer.warm_up(logits)

    @no_ambient_mesh()
    def execute(self, scheduled: SchedulerOutput) -> bool:
        """Starts the step, if it has any tokens."""
        if self._last:  # Under async scheduling vLLM has not asked for it yet.
            self._last.get_output()
        starts = self._update(scheduled)
        runs = {}
        for id_, count in scheduled.num_scheduled_tokens.items():
            request, start = self._requests[id_], starts[id_]
            runs[id_] = Run(request.tokens[start : start + count], start, request.pages)
            assert len(runs[id_].tokens) == count, "scheduled past the request's last token"
        if runs:
            self._started = runs, self.runtime.forward(list(runs.values()))
        return bool(runs)

    def _update(self, scheduled: SchedulerOutput) -> dict[str, int]:
        """Gives the position at which each scheduled request goes on."""
        for id_ in scheduled.finished_req_ids:  # An aborted request may never have been here.
            self._requests.pop(id_, None)
            self._prompts.pop(id_, None)
        starts = {}
        for new in scheduled.scheduled_new_reqs:
            params = new.sampling_params
            seed = int(self._seeds.integers(2**63)) if params.seed is None else int(params.seed)
            request = Request(
                params, [*new.prompt_token_ids], [*new.block_ids[0]], seed, self._vocab_size
            )
            self._requests[new.req_id], starts[new.req_id] = request, new.num_computed_tokens
            if params.prompt_logprobs is not None:
                self._prompts[new.req_id] = PromptScores(request)
        known = scheduled.scheduled_cached_reqs
        for id_, pages, start in zip(
            known.req_ids, known.new_block_ids, known.num_computed_tokens, strict=True
        ):
            request, starts[id_] = self._requests[id_], start
            if id_ in known.resumed_req_ids:
                request.pages = []
                request.tokens = [*known.all_token_ids.get(id_, request.tokens)]
            request.pages += pages[0] if pages else ()
        return starts

    @no_ambient_mesh()
    def sample(self, grammar: GrammarOutput | None) -> StepOutput:
        assert self._started is not None
        (runs, hidden), self._started = self._started, None
        requests = {id_: self._requests[id_] for id_ in runs}
        ends = dict(
            zip(runs, itertools.accumulate(len(run.tokens) for run in runs.values()), strict=True)
        )
        for id_ in self._prompts.keys() & runs.keys():
            self._score_prompt(id_, runs[id_], hidden, ends[id_] - len(runs[id_].tokens))

        # After a preemption a request recomputes its own output, so the prompt's end is not enough.
        ready = [
            id_
            for id_, run in runs.items()
            if run.start + len(run.tokens) == len(requests[id_].tokens)
        ]
        masks = self._grammar_masks(grammar)
        blocks = [
            self._sample_block(ready[rows], logits, masks)
            for rows, logits in self.runtime.logits(hidden, [ends[id_] - 1 for id_ in ready])
        ]
        prompts = {id_: self._prompts.pop(id_) for id_ in ready if id_ in self._prompts}
        self._last = StepOutput(requests, blocks, prompts)
        return self._last

    def _grammar_masks(self, grammar: GrammarOutput | None) -> dict[str, np.ndarray]:
        if grammar is None:
            return {}
        masks = grammar.grammar_bitmask.view(np.uint32)[:, : mask_words(self._vocab_size)]
        masks = np.pad(masks, ((0, 0), (0, mask_words(self._vocab_size) - masks.shape[1])))
        return dict(zip(grammar.structured_output_request_ids, masks, strict=False))

    def _sample_block(
        self, ids: list[str], logits: Logits, masks: dict[str, np.ndarray]
    ) -> SampledBlock:
        tokens, processed = sample(
            logits, [self._requests[id_].draw(masks.get(id_)) for id_ in ids]
        )
        options = [self._requests[id_].params for id_ in ids]
        if all(params.num_logprobs is None for params in options):
            return SampledBlock(ids, tokens)
        values = self._scorer.values(processed if self._scores_processed else logits)
        best = max(
            0 if p.logprob_token_ids else columns(p.logprobs, self._vocab_size) for p in options
        )
        named = any(params.logprob_token_ids for params in options)
        return SampledBlock(
            ids, tokens, self._scorer.score(values, tokens, best), values if named else None
        )

    def _score_prompt(self, id_: str, run: Run, hidden: Hidden, offset: int) -> None:
        request, scores = self._requests[id_], self._prompts[id_]
        following = request.tokens[run.start + 1 : request.prompt_length][: len(run.tokens)]
        for rows, logits in self.runtime.logits(hidden, range(offset, offset + len(following))):
            targets = np.zeros(len(logits), np.int32)
            targets[: rows.stop - rows.start] = following[rows]
            if self.prompt_temperature != 1:
                logits = heat(logits, np.full(len(logits), self.prompt_temperature, np.float32))
            block = self._scorer.score(self._scorer.values(logits), targets, scores.best)
            scores.add(slice(run.start + rows.start, run.start + rows.stop), block)
