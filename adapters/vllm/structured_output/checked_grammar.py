"""A request's grammar as vLLM's scheduler sees it: timed, checked at its end, and failing alone."""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Iterator, Set
from typing import Any, NoReturn

import torch
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from maxtext_vllm.adapters.vllm.structured_output.answers import check_answer
from maxtext_vllm.adapters.vllm.structured_output.compile_process import STEP_SECONDS
from maxtext_vllm.adapters.vllm.structured_output.planning import WHOLE_ANSWER, Plan, summary
from maxtext_vllm.adapters.vllm.structured_output.schemas import GrammarError
from maxtext_vllm.adapters.vllm.structured_output.tag_answers import check_tagged_answer
from maxtext_vllm.adapters.vllm.structured_output.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

# Ordinary grammars stay far below this much processor time.
_USUAL_SECONDS_AT_FIRST = 0.02
_USUAL_SECONDS_A_TOKEN = 0.001


class CheckedGrammar(StructuredOutputGrammar):
    """Wraps any library's grammar, `inner`, to time it and to check its finished answer.

    On a failure `refuse` gets the reason, and no token is allowed.
    """

    def __init__(
        self,
        inner: Any,
        plan: Plan,
        vocabulary: Vocabulary,
        refuse: Callable[[str], None],
        stop_tokens: Set[int],
    ) -> None:
        self._inner = inner
        self._plan = plan
        self._vocabulary = vocabulary
        self._refuse = refuse
        self._stop_tokens = stop_tokens
        self._failed = False
        self._tokens: list[int] = []
        self._overruns = 0
        self._seconds = 0.0
        self._reported_seconds = 0.0

    @property
    def is_slow(self) -> bool:
        return self._seconds > _USUAL_SECONDS_AT_FIRST + _USUAL_SECONDS_A_TOKEN * len(self._tokens)

    def take_seconds(self) -> float:
        """Returns the processor time that the grammar has taken since the last call."""
        seconds = self._seconds - self._reported_seconds
        self._reported_seconds = self._seconds
        return seconds

    def fill_bitmask(self, bitmask: torch.Tensor, batch_index: int) -> None:
        if not self._failed:
            with self._step():
                self._inner.fill_bitmask(bitmask, batch_index)
        if self._failed:
            bitmask[batch_index] = 0

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        if self._failed:
            return False
        self._tokens += tokens
        with self._step():
            if not self._inner.accept_tokens(request_id, tokens):
                raise GrammarError("The grammar allows no token that the other options allow.")
            if self._inner.is_terminated():
                self._check_answer()
        return not self._failed

    def _check_answer(self) -> None:
        schemas = self._plan.schemas
        *tokens, stop = (self._vocabulary.tokens[token] for token in self._tokens)
        answer = b"".join(tokens)
        if WHOLE_ANSWER in schemas:
            check_answer(answer, schemas[WHOLE_ANSWER])
        elif self._plan.tag:
            texts = [text.decode(errors="replace") for text in (answer, answer + stop)]
            check_tagged_answer(texts, self._plan.tag)
        elif schemas:
            for name, text in self._inner.captures():
                check_answer(text, schemas[name])

    def is_terminated(self) -> bool:
        return not self._failed and self._inner.is_terminated()

    @contextlib.contextmanager
    def _step(self) -> Iterator[None]:
        start = time.thread_time()
        try:
            yield
            self._overruns += time.thread_time() - start > STEP_SECONDS
            if self._overruns > 1:  # One may be Python's collector.
                raise GrammarError(f"The grammar takes over {STEP_SECONDS} s a token. Simplify it.")
        except Exception as error:  # A library's own error must not end the engine.
            self._failed = True
            self._refuse(reason_for(error))
        self._seconds += time.thread_time() - start

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        """Returns the drafts that the grammar allows, short of any stop token.

        The answer is checked at a stop token.
        """
        valid = []
        if not self._failed and not self._inner.is_terminated():
            with self._step():
                going_on = itertools.takewhile(lambda t: t not in self._stop_tokens, tokens)
                valid = self._inner.validate_tokens(list(going_on))
        return valid

    def rollback(self, num_tokens: int) -> None:
        if not self._failed:
            del self._tokens[-num_tokens:]
            with self._step():
                self._inner.rollback(num_tokens)

    def reset(self) -> NoReturn:
        raise NotImplementedError("vLLM does not call this.")


def reason_for(error: Exception) -> str:
    if isinstance(error, GrammarError):
        return str(error)
    logger.warning("A grammar failed.", exc_info=error)
    return f"The grammar cannot be followed: {summary(str(error))}. Simplify it."
