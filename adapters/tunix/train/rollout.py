"""The sampler of a run: its limits, its seeds and its settings."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from tunix.rl.rollout.base_rollout import RolloutConfig

from maxtext_vllm.adapters.tunix.rollout import MaxTextRollout
from maxtext_vllm.adapters.tunix.seeds import RowSeeds
from maxtext_vllm.adapters.tunix.tokens import RolloutTokens
from maxtext_vllm.adapters.tunix.train.data.lengths import Lengths
from maxtext_vllm.config import Config
from maxtext_vllm.utils.call_queue import Call, Pending


class Rollout(MaxTextRollout):
    """A rollout that is called by one thread at a time.

    A row and its completion have at most `total_length` tokens, or that row's entry of `ends_at`.
    Once `stopped` is set, the caller gets an error in place of its samples.
    """

    def __init__(self, *, total_length: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._total_length = total_length
        self.ends_at: Sequence[int] = ()
        self.stopped = False

    @property
    def tokens(self) -> RolloutTokens:
        return self._tokens

    def _start[T](
        self,
        call: Call,
        rows: list[list[int]],
        options: list[dict[str, Any]],
        finish: Callable[[list[Any]], T],
    ) -> Pending[T]:
        ends, self.ends_at = self.ends_at or [self._total_length] * len(rows), ()
        cut = [
            each | {"max_tokens": min(each["max_tokens"], end - len(row))}
            for row, each, end in zip(rows, options, ends, strict=True)
        ]
        pending = super()._start(call, rows, cut, finish)

        def step() -> None:
            if self.stopped:
                raise InterruptedError("The run has ended.")
            pending.step()

        return dataclasses.replace(pending, step=step)

    def seed(self, rollout_config: RolloutConfig, *entropy: int) -> None:
        """Makes the next samples depend on `entropy`, and not on how many have been drawn."""
        rollout_config.seed = int(np.random.default_rng(entropy).integers(2**31))
        self._seeds = RowSeeds(by_prompt=False)


def rollout_config(
    config: Config, lengths: Lengths, spare: int = 0, **others: Any
) -> RolloutConfig:
    on_cpu = jax.default_backend() == "cpu"
    return RolloutConfig(
        max_prompt_length=lengths.prompt,
        max_tokens_to_generate=lengths.completion,
        kv_cache_size=lengths.total + spare,
        rollout_vllm_hbm_utilization=None if on_cpu else config.hbm_utilization_vllm,
        seed=0,
        **others,
    )
