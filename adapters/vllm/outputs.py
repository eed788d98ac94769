"""A step's results: on the device until vLLM asks for them, then in vLLM's types."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from vllm.v1.outputs import (
    AsyncModelRunnerOutput,
    LogprobsLists,
    LogprobsTensors,
    ModelRunnerOutput,
)

from maxtext_vllm.adapters.vllm.request import Request
from maxtext_vllm.compat.empty_tensors import sendable_tensor
from maxtext_vllm.compat.failed_requests import BAD_REQUEST, OutputWithFailures
from maxtext_vllm.runtime.sampling_ops import FAILED, Scores

logger = logging.getLogger(__name__)

NO_WEIGHTS = "The engine has no weights, as after a sleep at level 2. Update or reload them."
_NOT_FINITE = "The model's logits are not finite. Check the weights and the dtype."
_NO_CHOICE = BAD_REQUEST + (
    "One of allowed_token_ids, bad_words, logit_bias, min_tokens and the structured output rules "
    "out all the tokens that the others allow, or the grammar has a dead end. Allow another token."
)


def columns(count: int | None, vocab_size: int) -> int:
    """How many of the likeliest tokens a `logprobs` value asks for."""
    return vocab_size if count == -1 else min(count or 0, vocab_size)


@dataclasses.dataclass
class SampledBlock:
    """`positions` are the tokens' in their requests. `values` scores the whole vocabulary."""

    ids: list[str]
    positions: list[int]
    tokens: jax.Array
    scores: Scores | None
    values: jax.Array | None
    without_choice: set[str]  # Those of `ids` whose options allow no token.


class PromptScores:
    """A prompt's log-probabilities, gathered chunk by chunk. Row i scores token i + 1."""

    def __init__(self, request: Request) -> None:
        self.best = columns(request.params.prompt_logprobs, request.vocab_size)
        self._rows = request.prompt_length - 1
        self._blocks: list[tuple[slice, Scores]] = []

    def add(self, rows: slice, scores: Scores) -> None:
        self._blocks.append((rows, scores))

    def tensors(self) -> LogprobsTensors:
        shape = self._rows, self.best + 1
        tokens = np.zeros(shape, np.int32)
        values = np.full(shape, np.nan, np.float32)
        ranks = np.zeros(self._rows, np.int32)
        for rows, on_device in self._blocks:
            scores = jax.device_get(on_device)
            count = rows.stop - rows.start
            tokens[rows] = scores.tokens[:count, : shape[1]]
            values[rows] = scores.values[:count, : shape[1]]
            ranks[rows] = scores.ranks[:count]
        return LogprobsTensors(*map(sendable_tensor, (tokens, values, ranks)))


class StepOutput(AsyncModelRunnerOutput):
    def __init__(
        self,
        requests: dict[str, Request],
        blocks: list[SampledBlock],
        prompts: dict[str, PromptScores],
        routed_experts: Callable[[], Any] | None = None,
    ) -> None:
        self._routed_experts = routed_experts
        self._failures = {id_: r.failure for id_, r in requests.items() if r.failure}
        self._requests = requests
        self._blocks = blocks
        self._prompts = prompts
        self._index = {id_: index for index, id_ in enumerate(requests)}
        self._output: ModelRunnerOutput | None = None

    def get_output(self) -> ModelRunnerOutput:
        """Waits for the device. The first call also puts each token in its placeholder's place."""
        if self._output is None:
            self._output = self._collect()
            self._blocks = []
            self._prompts = {}
            self._routed_experts = None
        return self._output

    def _collect(self) -> ModelRunnerOutput:
        sampled: list[list[int]] = [[] for _ in self._requests]
        failed = self._failures
        for block in self._blocks:
            tokens = np.asarray(block.tokens).tolist()
            for id_, position, token in zip(block.ids, block.positions, tokens, strict=False):
                # A failed request needs some token too: its next step may be scheduled already.
                self._requests[id_].tokens[position] = max(token, 0)
                if token != FAILED:
                    sampled[self._index[id_]] = [token]
                elif id_ in block.without_choice:
                    failed[id_] = _NO_CHOICE
                else:
                    logger.error("Request %s fails: its logits are not finite.", id_)
                    failed[id_] = _NOT_FINITE
        return OutputWithFailures(
            req_ids=list(self._requests),
            req_id_to_index=self._index,
            sampled_token_ids=sampled,
            logprobs=self._logprobs(),
            prompt_logprobs_dict={
                id_: scores.tensors() for id_, scores in self._prompts.items() if id_ not in failed
            },
            aux_output_connector_output=self._routed_experts and self._routed_experts(),
            failures=failed,
        )

    def _logprobs(self) -> LogprobsLists | None:
        if all(block.scores is None for block in self._blocks):
            return None
        requests = self._requests.values()
        width = 1 + max(columns(r.params.num_logprobs, r.vocab_size) for r in requests)
        tokens = np.zeros((len(requests), width), np.int32)
        values = np.full((len(requests), width), -np.inf, np.float32)
        ranks = np.zeros(len(requests), np.int32)
        for block in self._blocks:
            if block.scores is None:
                continue
            scores = jax.device_get(block.scores)
            rows = [self._index[id_] for id_ in block.ids]
            shared = min(width, scores.tokens.shape[1])
            tokens[rows, :shared] = scores.tokens[: len(rows), :shared]
            values[rows, :shared] = scores.values[: len(rows), :shared]
            ranks[rows] = scores.ranks[: len(rows)]
            for place, (id_, row) in enumerate(zip(block.ids, rows, strict=True)):
                if named := self._requests[id_].params.logprob_token_ids:
                    tokens[row, 1 : len(named) + 1] = named
                    values[row, 1 : len(named) + 1] = np.asarray(block.values)[place, named]
        return LogprobsLists(tokens, values, ranks)
