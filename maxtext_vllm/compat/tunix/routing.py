"""Carries a rollout's routed experts to Tunix's learners, each row on its own token.

Three things are in the way, and each part can go when Tunix mends its own:
- `RLEngine.generate` leaves `routed_experts` out of its result, so no learner replays any.
- `align_routed_experts` counts on a row for the last token, which was never routed. Without one it
  puts every row a token late.
- The agentic learner's `_model_call` does not take the `routed_experts_prompt_start` that its own
  collector passes from the second turn on.
"""

import contextvars
import dataclasses
import functools
from typing import Any

import numpy as np

from maxtext_vllm.compat.patch import patch

UNROUTED = -1

_collected: contextvars.ContextVar[list[np.ndarray]] = contextvars.ContextVar("routed_experts")


def for_every_token(rows: np.ndarray, length: int) -> np.ndarray:
    missing = (0, length - len(rows))
    return np.pad(rows.astype(np.int16), (missing, (0, 0), (0, 0)), constant_values=UNROUTED)


@functools.cache
def keep_routed_experts(rollout_class: Any) -> None:
    """Keeps the routed experts in the output of every cluster whose rollout is of this class."""
    keep_in_cluster()
    _patch_agentic_learner()

    @patch(rollout_class, "generate")
    def collecting(generate: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        if (rows := _collected.get(None)) is None:
            return generate(self, *args, **kwargs)
        output = generate(self, *args, **kwargs)
        if output.routed_experts:
            lengths = output.prompt_lengths + list(map(len, output.tokens))
            rows.extend(map(for_every_token, output.routed_experts, lengths))
        return output


@functools.cache
def keep_in_cluster() -> None:
    from tunix.rl.rl_cluster import RLEngine

    @patch(RLEngine, "generate")
    def keeping(generate: Any, self: RLEngine, *args: Any, **kwargs: Any) -> Any:
        rows: list[np.ndarray] = []
        token = _collected.set(rows)
        try:
            output = generate(self, *args, **kwargs)
        finally:
            _collected.reset(token)
        return dataclasses.replace(output, routed_experts=rows) if rows else output


@functools.cache
def _patch_agentic_learner() -> None:
    from tunix.rl.agentic.agentic_rl_learner import AgenticRLLearner

    @patch(AgenticRLLearner, "_model_call")
    def from_start(
        model_call: Any, self: Any, *args: Any, routed_experts_prompt_start: int = 0, **kw: Any
    ) -> Any:
        output = model_call(self, *args, **kw)
        if not output.routed_experts:
            return output
        # The collector takes a turn's last token from the next turn, which does route it.
        rows = [each[routed_experts_prompt_start:-1] for each in output.routed_experts]
        return dataclasses.replace(output, routed_experts=rows)
