"""Runs a pooling model: each prompt is computed once, and gives embeddings or scores."""

import dataclasses
from typing import Any

import numpy as np
import torch
from vllm.pooling_params import PoolingParams
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import ModelRunnerOutput

from maxtext_vllm.adapters.vllm.worker.cache_groups import PageLists
from maxtext_vllm.adapters.vllm.worker.outputs import NO_WEIGHTS
from maxtext_vllm.adapters.vllm.worker.poolers import Pooler
from maxtext_vllm.adapters.vllm.worker.pooling_heads import PoolingHead
from maxtext_vllm.adapters.vllm.worker.request_states import Pages, update_states
from maxtext_vllm.compat.jax.ambient_mesh import no_ambient_mesh
from maxtext_vllm.compat.vllm.engine.empty_tensors import sendable_tensor
from maxtext_vllm.compat.vllm.engine.failed_requests import BAD_REQUEST, OutputWithFailures
from maxtext_vllm.runtime.batching import SequenceChunk
from maxtext_vllm.runtime.compilation import aot
from maxtext_vllm.runtime.model_runner import ModelRunner
from maxtext_vllm.runtime.scorer import Scorer

_NOT_FINITE = "The model's output is not finite. Check the weights and the dtype."


@dataclasses.dataclass
class _Prompt:
    params: PoolingParams
    tokens: list[int]
    pages: Pages
    pooler: Pooler
    pooled: int = 0  # A preempted prompt is computed again, and no token may count twice.


class PoolingRunner:
    def __init__(self, executor: ModelRunner, head: PoolingHead) -> None:
        self.executor = executor
        self._head = head
        self._scorer = Scorer(executor, head.layers)
        self._prompts: dict[str, _Prompt] = {}

    def initialize_kv_cache(self, kv_cache_config: KVCacheConfig) -> None:
        self.page_lists = PageLists(self.executor, kv_cache_config)

    def admit(self, request: Any) -> None:
        tokens = request.prompt_token_ids
        request.prompt_token_ids = self._head.trimmed(tokens, request.pooling_params)

    def finish_steps(self) -> None:
        """Does nothing: a pooling step is never left running."""

    @no_ambient_mesh()
    def warm_up(self) -> None:
        self._scorer.scores([aot.warm_up_passes(self.executor)], [0])

    @no_ambient_mesh()
    def execute_model(self, scheduled: SchedulerOutput) -> ModelRunnerOutput:
        starts = update_states(self._prompts, scheduled, self.page_lists, self._new_prompt)
        counts = scheduled.num_scheduled_tokens
        spans = {id_: range(starts[id_], starts[id_] + count) for id_, count in counts.items()}
        results = {}
        failures = {}
        if not self.executor.weights.complete:
            failures = dict.fromkeys(spans, NO_WEIGHTS)
        elif spans:
            self._pool(spans)
        for id_, span in spans.items():
            prompt = self._prompts[id_]
            if id_ in failures or span.stop < len(prompt.tokens):
                continue
            if refusal := self._head.refusal(prompt.tokens, prompt.params):
                failures[id_] = f"{BAD_REQUEST}{refusal}"
            elif np.isfinite(pooled := prompt.pooler.result()).all():
                result = self._head.finish(torch.from_numpy(pooled), prompt.params)
                results[id_] = sendable_tensor(result.contiguous().numpy())
            else:
                failures[id_] = _NOT_FINITE
        return OutputWithFailures(
            req_ids=list(spans),
            req_id_to_index={id_: index for index, id_ in enumerate(spans)},
            pooler_output=[results.get(id_) for id_ in spans],
            failures=failures,
        )

    def _new_prompt(self, new: NewRequestData, pages: Pages) -> _Prompt:
        tokens = [*new.prompt_token_ids]
        params = new.pooling_params
        return _Prompt(params, tokens, pages, self._head.pooler(tokens, params))

    def _pool(self, spans: dict[str, range]) -> None:
        chunks = []
        wanted = []
        indices: list[int] = []
        offset = 0
        for id_, span in spans.items():
            prompt = self._prompts[id_]
            tokens = prompt.tokens[span.start : span.stop]
            chunks.append(SequenceChunk(tokens, span.start, prompt.pages))
            if positions := prompt.pooler.positions(
                range(max(span.start, prompt.pooled), span.stop)
            ):
                wanted.append((prompt.pooler, positions, len(indices)))
                indices += (offset + position - span.start for position in positions)
            prompt.pooled = max(prompt.pooled, span.stop)
            offset += len(span)
        rows = self._scorer.scores(self.executor.forward(chunks, indices), indices)
        for pooler, positions, first in wanted:
            pooler.add(positions, rows[first : first + len(positions)])
