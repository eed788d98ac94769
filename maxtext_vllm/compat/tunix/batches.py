"""Gives Tunix's learners each row of the data whole, and once.

Each part can go when Tunix mends its own:
- Cutting a batch into micro-batches flattens a column that has several values a row, so a reward
  function gets those of other rows.
- A resumed learner skips a batch for each update, though it makes `num_iterations` from one.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from maxtext_vllm.compat.patch import patch


@functools.cache
def keep_rows() -> None:
    from tunix.rl.rl_learner import RLLearner

    @patch(RLLearner, "_create_micro_batch_iterator")
    def by_row(original: Callable[..., Any], self: Any, batches: Iterator[Any], size: int) -> Any:
        listed = ({name: _rows(column) for name, column in batch.items()} for batch in batches)
        return original(self, listed, size)

    @patch(RLLearner, "__init__")
    def resuming(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        self._last_iter_step //= self._num_iterations()


def _rows(column: Any) -> Any:
    return list(np.asarray(column)) if getattr(column, "ndim", 0) > 1 else column
