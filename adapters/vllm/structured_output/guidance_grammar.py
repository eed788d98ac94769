"""One request's llguidance matcher.

vLLM's own gives the end token when the matcher fails, so a cut answer would pass for a whole one.
It also knows only one end token, where a request may have several.
"""

from collections.abc import Set

import llguidance
import numpy as np
import torch

from maxtext_vllm.adapters.vllm.structured_output.planning import LIMITS, Plan, summary
from maxtext_vllm.adapters.vllm.structured_output.schemas import GrammarError
from maxtext_vllm.adapters.vllm.structured_output.vocabulary import Vocabulary


class GuidanceGrammar:
    """An llguidance matcher, with the methods of `StructuredOutputGrammar` that a step calls."""

    def __init__(self, plan: Plan, vocabulary: Vocabulary, stop_tokens: Set[int]) -> None:
        by_name = plan.special_tokens_by_name
        tokenizer = vocabulary.special_by_name if by_name else vocabulary.special_as_text
        self._matcher = llguidance.LLMatcher(tokenizer, plan.grammar, log_level=0, limits=LIMITS)
        self._end = vocabulary.end
        self._stop_tokens = stop_tokens
        self._stops = vocabulary.mask_of(stop_tokens)
        self._spells_special = by_name or plan.special_tokens_as_text
        self._usable = ~self._stops if self._spells_special else vocabulary.ordinary & ~self._stops
        self._terminated = False
        self._before_drafts = self._matcher
        self._mask: np.ndarray | None = self._compute_mask()  # Now, away from the engine's loop.

    def fill_bitmask(self, bitmask: torch.Tensor, index: int) -> None:
        if self._mask is None:
            self._mask = self._compute_mask()
        bitmask.numpy()[index] = self._mask

    def _compute_mask(self) -> np.ndarray:
        matcher = self._matcher
        mask = np.frombuffer(matcher.compute_bitmask(), np.int32)[: len(self._stops)] & self._usable
        self._raise_if_failed()
        if matcher.is_accepting():
            return mask | self._stops
        for token in self._stop_tokens if self._spells_special else ():
            if matcher.validate_tokens([token, self._end]) == 2:  # It is the grammar's last word.
                mask.view(np.uint32)[token // 32] |= 1 << token % 32
        return mask

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        self._mask = None
        for token in tokens:
            self._terminated = token in self._stop_tokens
            if self._terminated and self._matcher.is_accepting():
                return True
            self._matcher.consume_token(token)
            self._raise_if_failed()
            if self._terminated:
                return bool(self._matcher.is_accepting())
        return True

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        self._before_drafts = self._matcher.deep_copy()
        return tokens[: self._matcher.validate_tokens(tokens)]

    def rollback(self, num_tokens: int) -> None:
        """Takes back the drafts that were last validated.

        llguidance's own rollback fails on some grammars.
        """
        self._matcher = self._before_drafts
        self._mask = None

    def is_terminated(self) -> bool:
        return self._terminated

    def captures(self) -> list[tuple[str, bytes]]:
        return list(self._matcher.get_captures())

    def _raise_if_failed(self) -> None:
        if not self._matcher.is_error():
            return
        if (cause := self._matcher.get_error()).startswith("NoExtension"):
            raise GrammarError(
                "The grammar has a dead end, where no text can go on or end. Correct it."
            )
        raise GrammarError(
            f"The grammar is too costly to follow ({summary(cause)}). Simplify it, and above all "
            "any repetition within a repetition."
        )
