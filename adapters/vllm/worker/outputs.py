"""A step's results: on the device until vLLM asks for them, then in vLLM's types."""

import dataclasses
import itertools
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
from maxtext_vllm.compat.vllm.engine.checked_drafts import OutputWithDrafts
from maxtext_vllm.compat.vllm.engine.empty_tensors import sendable_tensor
from maxtext_vllm.compat.vllm.engine.failed_requests import BAD_REQUEST
from maxtext_vllm.runtime.sampling.sampling_ops import FAILED, Scores

logger = logging.getLogger(__name__)

NO_WEIGHTS = "The engine has no weights, as after a sleep at level 2. Update or reload them."
_NOT_FINITE = "The model's logits are not finite. Check the weights and the dtype."
_NO_CHOICE = BAD_REQUEST + (
    "One of allowed_token_ids, bad_words, logit_bias, min_tokens and the structured output rules "
    "out all the tokens that the others allow, or the grammar has a dead end. Allow another token."
)


def columns(count: int | None, vocab_size: int) -> int:
    """Returns how many of the likeliest tokens a `logprobs` value asks for."""
    return vocab_size if count == -1 else min(count or 0, vocab_size)


@dataclasses.dataclass
class SampledBlock:
    """The results of one call of the sampler.

    `positions` are the tokens' in their requests. `values` scores `logprob_token_ids`. A request
    has a row for each of its drafts, and one more.
    """

    ids: list[str]
    positions: list[int]
    tokens: jax.Array
    scores: Scores | None
    values: jax.Array | None
    without_choice: set[int]  # The rows whose options allow no token.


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
        checked_drafts: dict[str, int],
        routed_experts: Callable[[], Any] | None = None,
    ) -> None:
        self._checked_drafts = checked_drafts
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
        kept = [self._accept(block, sampled) for block in self._blocks]
        return OutputWithDrafts(
            req_ids=list(self._requests),
            req_id_to_index=self._index,
            sampled_token_ids=sampled,
            logprobs=self._logprobs(sampled, kept),
            prompt_logprobs_dict={
                id_: scores.tensors() for id_, scores in self._prompts.items() if id_ not in failed
            },
            aux_output_connector_output=self._routed_experts and self._routed_experts(),
            failures=failed,
            checked_drafts=self._checked_drafts,
        )

    def _accept(self, block: SampledBlock, sampled: list[list[int]]) -> dict[int, int]:
        """Adds a block's accepted tokens to `sampled`.

        Returns the row of each, with its place among its request's new tokens.
        """
        kept = {}
        tokens = np.asarray(block.tokens).tolist()
        for row, (id_, position) in enumerate(zip(block.ids, block.positions, strict=True)):
            request = self._requests[id_]
            own = sampled[self._index[id_]]
            token = tokens[row]
            if position >= len(request.tokens):  # It follows a rejected draft.
                continue
            if token == FAILED and own:  # The request may end before it comes to this.
                request.reject_drafts(position)
                continue
            if 0 <= request.tokens[position] != token:
                request.reject_drafts(position + 1)
            # A failed request needs some token too: its next step may be scheduled already.
            request.tokens[position] = max(token, 0)
            if token != FAILED:
                kept[row] = len(own)
                own.append(token)
            elif row in block.without_choice:
                self._failures[id_] = _NO_CHOICE
            else:
                logger.error("Request %s fails: its logits are not finite.", id_)
                self._failures[id_] = _NOT_FINITE
        return kept

    def _logprobs(
        self, sampled: list[list[int]], kept: list[dict[int, int]]
    ) -> LogprobsLists | None:
        if all(block.scores is None for block in self._blocks):
            return None
        requests = self._requests.values()
        width = 1 + max(columns(r.params.num_logprobs, r.vocab_size) for r in requests)
        offsets = list(itertools.accumulate(map(len, sampled), initial=0))
        tokens = np.zeros((offsets[-1], width), np.int32)
        values = np.full((offsets[-1], width), -np.inf, np.float32)
        ranks = np.zeros(offsets[-1], np.int32)
        for block, places in zip(self._blocks, kept, strict=True):
            if block.scores is None:
                continue
            scores = jax.device_get(block.scores)
            rows = list(places)
            targets = [offsets[self._index[block.ids[row]]] + places[row] for row in rows]
            shared = min(width, scores.tokens.shape[1])
            tokens[targets, :shared] = scores.tokens[rows, :shared]
            values[targets, :shared] = scores.values[rows, :shared]
            ranks[targets] = scores.ranks[rows]
            for row, target in zip(rows, targets, strict=True):
                if named := self._requests[block.ids[row]].params.logprob_token_ids:
                    tokens[target, 1 : len(named) + 1] = named
                    values[target, 1 : len(named) + 1] = np.asarray(block.values)[row, : len(named)]
        return LogprobsLists(tokens, values, ranks, offsets)
