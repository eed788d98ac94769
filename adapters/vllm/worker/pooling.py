"""Runs a reward model: each prompt is computed once, and its tokens' scores are the result."""

import dataclasses
from typing import Any

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.pooler.activations import get_act_fn
from vllm.pooling_params import PoolingParams
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import ModelRunnerOutput

from maxtext_vllm.adapters.vllm.worker.cache_groups import PageLists
from maxtext_vllm.adapters.vllm.worker.outputs import NO_WEIGHTS
from maxtext_vllm.adapters.vllm.worker.request_states import Pages, update_states
from maxtext_vllm.compat.jax.ambient_mesh import no_ambient_mesh
from maxtext_vllm.compat.vllm.engine.empty_tensors import sendable_tensor
from maxtext_vllm.compat.vllm.engine.failed_requests import BAD_REQUEST, OutputWithFailures
from maxtext_vllm.runtime.batching import SequenceChunk
from maxtext_vllm.runtime.compilation import aot
from maxtext_vllm.runtime.model_runner import ModelRunner
from maxtext_vllm.runtime.scorer import HeadLayers, Scorer

_NOT_FINITE = "The model's scores are not finite. Check the weights and the dtype."


@dataclasses.dataclass
class _Prompt:
    params: PoolingParams
    tokens: list[int]
    pages: Pages
    scores: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)  # By position.

    def scored(self, positions: range) -> list[int]:
        if self.params.task == "classify":
            return [at for at in positions[-1:] if at == len(self.tokens) - 1]
        tag = self.params.step_tag_id
        return [at for at in positions if tag is None or self.tokens[at] == tag]


def _new_prompt(new: NewRequestData, pages: Pages) -> _Prompt:
    return _Prompt(new.pooling_params, [*new.prompt_token_ids], pages)


class PoolingRunner:
    def __init__(self, vllm_config: VllmConfig, executor: ModelRunner, head: HeadLayers) -> None:
        model = vllm_config.model_config
        self.executor = executor
        self._scorer = Scorer(executor, head)
        self._pooler = model.pooler_config
        self._activation = get_act_fn(model.hf_config, static_num_labels=False)
        self._pad = getattr(model.hf_text_config, "pad_token_id", None)
        self._prompts: dict[str, _Prompt] = {}

    def initialize_kv_cache(self, kv_cache_config: KVCacheConfig) -> None:
        self.page_lists = PageLists(self.executor, kv_cache_config)

    def admit(self, request: Any) -> None:
        """Cuts the trailing padding off a prompt that is to be classified.

        transformers scores a sequence at its last token that is no padding.
        """
        tokens = request.prompt_token_ids
        if request.pooling_params.task == "classify":
            last = max((at for at, token in enumerate(tokens) if token != self._pad), default=0)
            request.prompt_token_ids = tokens[: last + 1]

    def finish_steps(self) -> None:
        """Does nothing: a pooling step is never left running."""

    @no_ambient_mesh()
    def warm_up(self) -> None:
        self._scorer.scores([aot.warm_up_passes(self.executor)], [0])

    @no_ambient_mesh()
    def execute_model(self, scheduled: SchedulerOutput) -> ModelRunnerOutput:
        starts = update_states(self._prompts, scheduled, self.page_lists, _new_prompt)
        counts = scheduled.num_scheduled_tokens
        spans = {id_: range(starts[id_], starts[id_] + count) for id_, count in counts.items()}
        results = {}
        failures = {}
        if not self.executor.weights.complete:
            failures = dict.fromkeys(spans, NO_WEIGHTS)
        elif spans:
            self._score(spans)
        for id_, span in spans.items():
            prompt = self._prompts[id_]
            if id_ not in failures and span.stop == len(prompt.tokens):
                if failure := self._fault(prompt):
                    failures[id_] = failure
                else:
                    results[id_] = self._result(prompt)
        return OutputWithFailures(
            req_ids=list(spans),
            req_id_to_index={id_: index for index, id_ in enumerate(spans)},
            pooler_output=[results.get(id_) for id_ in spans],
            failures=failures,
        )

    def _score(self, spans: dict[str, range]) -> None:
        chunks = []
        owners = []
        indices = []
        offset = 0
        for id_, span in spans.items():
            prompt = self._prompts[id_]
            tokens = prompt.tokens[span.start : span.stop]
            chunks.append(SequenceChunk(tokens, span.start, prompt.pages))
            for position in prompt.scored(span):
                owners.append((prompt, position))
                indices.append(offset + position - span.start)
            offset += len(span)
        scores = self._scorer.scores(self.executor.forward(chunks, indices), indices)
        for (prompt, position), row in zip(owners, scores, strict=True):
            prompt.scores[position] = row

    def _fault(self, prompt: _Prompt) -> str | None:
        labels = self._scorer.labels
        if any(not 0 <= label < labels for label in prompt.params.returned_token_ids or ()):
            return f"{BAD_REQUEST}returned_token_ids must be among the model's {labels} labels."
        return None if np.isfinite(list(prompt.scores.values())).all() else _NOT_FINITE

    def _result(self, prompt: _Prompt) -> torch.Tensor:
        params = prompt.params
        rows = [prompt.scores[position] for position in sorted(prompt.scores)]
        scores: np.ndarray = np.array(rows, np.float32).reshape(len(rows), self._scorer.labels)
        if params.task == "classify":
            (scores,) = scores
        elif params.returned_token_ids:
            scores = scores[:, params.returned_token_ids]
        scores = (scores - (self._pooler.logit_mean or 0)) / (self._pooler.logit_sigma or 1)
        if params.use_activation:
            scores = self._activation(torch.tensor(scores)).numpy()
        return sendable_tensor(scores)
