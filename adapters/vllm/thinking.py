"""`thinking_token_budget`: once a model has reasoned that long, it is made to end its reasoning."""

from vllm.config import ReasoningConfig


class ThinkingBudget:
    """Counts a request's reasoning tokens, and forces an end to them at the budget.

    As in vLLM, each block of reasoning has the whole budget, and one may begin in the prompt.
    """

    def __init__(self, budget: int, config: ReasoningConfig, prompt_length: int) -> None:
        self._prompt_length = prompt_length
        self._budget = budget
        self._start = config.reasoning_start_token_ids
        self._forced_end = config.reasoning_end_token_ids
        self._natural_end = config.natural_reasoning_end_token_ids
        self._read = 0
        self._began_at: int | None = None
        self._forced_at: int | None = None

    def forced_token(self, tokens: list[int]) -> int | None:
        """Returns the token that must follow `tokens`, if any. They may only grow between calls."""
        if self._forced_at is None:
            self._follow(tokens)
            if self._began_at is None or len(tokens) - self._began_at < self._budget:
                return None
            self._forced_at = len(tokens) - self._begun(tokens)
        done = len(tokens) - self._forced_at
        if done < len(self._forced_end) and tokens[self._forced_at :] == self._forced_end[:done]:
            return int(self._forced_end[done])
        self._read = len(tokens)
        self._began_at = None
        self._forced_at = None
        return None

    def _follow(self, tokens: list[int]) -> None:
        for length in range(self._read + 1, len(tokens) + 1):
            if _ends_with(tokens, length, self._start):
                # Saying it again within a block must not earn a new budget.
                if self._began_at is None or length <= self._prompt_length:
                    self._began_at = length
            elif any(_ends_with(tokens, length, e) for e in (self._natural_end, self._forced_end)):
                self._began_at = None
        self._read = len(tokens)

    def _begun(self, tokens: list[int]) -> int:
        """Returns how many tokens of the ending are there already, as after a preemption in it."""
        ending = self._forced_end
        return max(n for n in range(len(ending)) if _ends_with(tokens, len(tokens), ending[:n]))


def _ends_with(tokens: list[int], length: int, ending: list[int]) -> bool:
    return length >= len(ending) and tokens[length - len(ending) : length] == ending
