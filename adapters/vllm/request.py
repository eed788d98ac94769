"""One request's tokens and pages, and what its sampling options mean for its next token."""

import copy
import dataclasses
from collections.abc import Collection, Iterable, Sequence

import numpy as np
from vllm.config import ReasoningConfig
from vllm.sampling_params import SamplingParams

from maxtext_vllm.adapters.vllm.media.features import Media
from maxtext_vllm.adapters.vllm.thinking import ThinkingBudget
from maxtext_vllm.runtime.batching import placeholder
from maxtext_vllm.runtime.sampling.sampler import LogitAdjustments, SamplingParameters, mask_words
from maxtext_vllm.weights.lora.adapter import Adapter

_GREEDY_BELOW = 1e-5


@dataclasses.dataclass
class Request:
    params: SamplingParams
    tokens: list[int]
    pages: tuple[list[int], ...]  # For each cache group.
    seed: int
    vocab_size: int
    reasoning: ReasoningConfig | None = None
    adapter: Adapter | None = None
    failure: str | None = None  # Why it cannot be run.
    media: Media | None = None

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        params = self.params
        ids = params.allowed_token_ids
        self._listed = None if ids is None else _bits(ids, self.vocab_size)
        self._biased_away = [t for t, bias in (params.logit_bias or {}).items() if bias == -np.inf]
        self._penalised = bool(
            params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
        )
        self._thinking = self._thinking_budget()
        self._thinking_at: dict[int, ThinkingBudget] = {}
        self.reads_its_output = bool(
            self._penalised or params.bad_words_token_ids or self._thinking
        )

    def _thinking_budget(self) -> ThinkingBudget | None:
        if (budget := self.params.thinking_token_budget) is None:
            return None
        return ThinkingBudget(budget, self.reasoning, self.prompt_length)

    def resume(self, tokens: Sequence[int]) -> None:
        """Resumes after a preemption, with the tokens that vLLM has kept."""
        self.tokens = list(tokens)
        self._thinking = self._thinking_budget()

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    def ends_within(self, count: int) -> bool:
        """Returns whether vLLM is sure to end the request at one of its last `count` tokens."""
        params = self.params
        newest = self.tokens[max(self.prompt_length, len(self.tokens) - count) :]
        stops = {params.eos_token_id, *(params.stop_token_ids or ())}
        return self.generated >= params.max_tokens or not stops.isdisjoint(newest)

    def expect_tokens(
        self, drafts: Sequence[int], masks: Iterable[np.ndarray | None], row: int
    ) -> list[SamplingParameters]:
        """Returns the sampling parameters for each draft's place, and for the one after the last.

        Each takes the drafts before it to be right. This also appends the drafts, and a placeholder
        for the last token, which is sampled in `row`.
        """
        rows = []
        self._thinking_at = {}
        for token, mask in zip([*drafts, placeholder(row)], masks, strict=False):
            rows.append(self.sampling_parameters(mask))
            if self._thinking:
                self._thinking_at[len(self.tokens)] = copy.copy(self._thinking)
            self.tokens.append(token)
        return rows

    def reject_drafts(self, position: int) -> None:
        """Drops the drafts from this position on."""
        del self.tokens[position:]
        self._thinking = self._thinking_at.get(position - 1)

    def sampling_parameters(self, grammar: np.ndarray | None = None) -> SamplingParameters:
        """Returns how to sample the next token. `grammar` is a structured output's token mask."""
        plain = self.draft_parameters(0)
        return plain._replace(allowed=self._allowed(grammar), adjustments=self._adjustments())

    def draft_parameters(self, ahead: int) -> SamplingParameters:
        """Returns how to sample the draft that is `ahead` tokens past the next one.

        It has the target's own randomness, so that a like distribution gives the same token.
        """
        params = self.params
        return SamplingParameters(
            temperature=params.temperature if params.temperature >= _GREEDY_BELOW else 0.0,
            top_k=max(params.top_k, 0),
            top_p=params.top_p,
            min_p=params.min_p,
            seed=self.seed,
            counter=self.generated + ahead,
            allowed=self._listed,
        )

    def _allowed(self, grammar: np.ndarray | None) -> np.ndarray | None:
        if self._thinking and (token := self._thinking.forced_token(self.tokens)) is not None:
            forced = _bits([token], self.vocab_size)
            if grammar is None or (grammar & forced).any():  # Or the answer has begun already.
                return forced
        masks = [mask for mask in (grammar, self._listed) if mask is not None]
        if banned := self._bad_word_endings() + self._biased_away:
            masks.append(~_bits(banned, self.vocab_size))
        if self.generated < self.params.min_tokens:
            going_on = ~_bits(self.params.all_stop_token_ids, self.vocab_size)
            # A grammar that is complete may stop early: it allows nothing else.
            if grammar is None or np.bitwise_and.reduce([*masks, going_on]).any():
                masks.append(going_on)
        return np.bitwise_and.reduce(masks) if masks else None

    def _bad_word_endings(self) -> list[int]:
        return [
            last
            for *start, last in self.params.bad_words_token_ids or ()
            if len(start) <= self.generated
            and self.tokens[len(self.tokens) - len(start) :] == start
        ]

    def _named_tokens(self) -> np.ndarray:
        """Returns the tokens so far, less those of prompt embeddings and a trainer's images."""
        named = np.ones(len(self.tokens), bool)
        for span in self.media.spans.spans if self.media else ():
            named[span.start : span.stop] = span.grid is not None
        tokens = np.array(self.tokens, np.int64)
        return tokens[named & (tokens < self.vocab_size)]

    def _adjustments(self) -> LogitAdjustments | None:
        params = self.params
        if not (params.logit_bias or self._penalised):
            return None
        biases = params.logit_bias or {}
        output = np.array(self.tokens[self.prompt_length :] if self._penalised else [], np.int64)
        seen = self._named_tokens() if params.repetition_penalty != 1 else output
        tokens = np.union1d(seen, np.array(list(biases), np.int64))
        bias = np.zeros(len(tokens))
        bias[tokens.searchsorted(list(biases))] = list(biases.values())
        counts = np.bincount(tokens.searchsorted(output), minlength=len(tokens))
        repetition = np.where(np.isin(tokens, seen), params.repetition_penalty, 1.0)
        charge = counts * params.frequency_penalty + (counts > 0) * params.presence_penalty
        return LogitAdjustments(tokens, np.stack([bias, repetition, charge]))


def _bits(tokens: Collection[int], vocab_size: int) -> np.ndarray:
    flags = np.zeros(32 * mask_words(vocab_size), bool)
    flags[[token for token in tokens if 0 <= token < vocab_size]] = True
    return np.packbits(flags, bitorder="little").view(np.uint32)
