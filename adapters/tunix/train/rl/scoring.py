"""Gives episodes their rewards, on a thread of its own, and sums them up."""

import collections
import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from maxtext_vllm.adapters.tunix.train import processes
from maxtext_vllm.adapters.tunix.train.rewards.functions import Result
from maxtext_vllm.adapters.tunix.train.rewards.rewards import Rewards
from maxtext_vllm.adapters.tunix.train.rl.episodes import Episode

logger = logging.getLogger(__name__)

type Results = Future[dict[str, Result]]


class Scorer:
    """The functions are called one at a time, and on the first host alone."""

    def __init__(self, rewards: Rewards) -> None:
        self._rewards = rewards
        self._thread = ThreadPoolExecutor(1)
        self._logged: dict[str, list[float]] = collections.defaultdict(list)
        self._warned = False

    def start(self, episodes: Sequence[Episode], step: int) -> Results:
        """`step` steps have been taken."""
        completions = [episode.completion for episode in episodes]
        if not processes.is_first():
            return self._thread.submit(dict)
        return self._thread.submit(self._rewards, completions, step)

    def finish(self, episodes: Sequence[Episode], started: Results) -> None:
        for name, result in processes.from_first(started.result).items():
            for episode, score in zip(episodes, result.scores, strict=True):
                episode.rewards[name] = score
            for metric, value in result.metrics:
                self._logged[metric].append(value)
            for column, values in result.extras.items():
                for episode, value in zip(episodes, values, strict=False):
                    episode.extras[column] = value
        weights = self._rewards.weights
        for episode in episodes:
            parts = [weights.get(name, 1) * score for name, score in episode.rewards.items()]
            episode.reward = float(np.nansum(parts))
            if np.isnan(parts).all() and not self._warned:
                self._warned = True
                logger.warning("Every reward is None for %s, so it gets 0.", episode.row.place)

    def score(self, episodes: Sequence[Episode], step: int) -> None:
        self.finish(episodes, self.start(episodes, step))

    def figures(self, episodes: Sequence[Episode]) -> dict[str, Any]:
        """Returns the mean of each reward, and of what the functions have logged since."""
        figures: dict[str, Any] = {
            "reward": float(np.mean([episode.reward for episode in episodes])),
            "rewards": {
                name: _mean([episode.rewards[name] for episode in episodes])
                for name in episodes[0].rewards
            },
        }
        logged, self._logged = self._logged, collections.defaultdict(list)
        return figures | ({"logged": {k: _mean(v) for k, v in logged.items()}} if logged else {})

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._rewards.close()


def _mean(values: list[float]) -> float | None:
    return None if np.isnan(values).all() else float(np.nanmean(values))
