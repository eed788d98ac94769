"""Decides when each step's episodes are sampled and scored.

With `off_policy_steps` = k, the episodes of step t + k are sampled as step t begins. So they are
scored while the trainer works, and come from weights that are at most k steps old.
"""

import collections
import itertools
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np
from tunix.rl.rl_cluster import Mode, Role

from maxtext_vllm.adapters.tunix.train.data.prompts import Row
from maxtext_vllm.adapters.tunix.train.data.rows import Rows
from maxtext_vllm.adapters.tunix.train.rl.cluster import Cluster
from maxtext_vllm.adapters.tunix.train.rl.episodes import Episode, Sampler
from maxtext_vllm.adapters.tunix.train.rl.scoring import Results, Scorer
from maxtext_vllm.adapters.tunix.train.settings.rl import Settings

OVERLONG = "overlong"


class Batches:
    """The episodes of every step from the cluster's next one on."""

    def __init__(
        self,
        cluster: Cluster,
        sampler: Sampler,
        scorer: Scorer,
        rows: Rows[Row],
        settings: Settings,
        seed: int,
    ) -> None:
        self._cluster = cluster
        self._sampler = sampler
        self._scorer = scorer
        self._rows = rows
        self._settings = settings
        self._seed = seed
        # On shared devices the sampler takes its turn, since each side needs the other's memory.
        apart = not cluster.is_colocated(Role.ACTOR, Role.ROLLOUT)
        self._thread = ThreadPoolExecutor(1) if apart else None
        self._ahead: dict[int, Future[tuple[list[Episode], Results | None]]] = {}
        self._begun: dict[int, int] = {}  # For each step, the one during which it was sampled.
        self._drawn: dict[int, list[Episode]] = collections.defaultdict(list)
        self._taken: list[Episode] = []
        self._stream: Iterator[Episode] = iter(())

    def take(self, step: int, count: int) -> list[Episode]:
        """Returns the step's next episodes, with their rewards."""
        if not self._taken:
            self._stream = self._episodes(step, count // self._settings.num_generations)
        episodes = list(itertools.islice(self._stream, count))
        self._taken += episodes
        return episodes

    def figures(self, step: int) -> dict[str, Any]:
        """Ends a step. Its reward is that of its own rows, before any group is passed over."""
        settings = self._settings
        taken, self._taken = self._taken, []
        drawn = self._drawn.pop(step, taken)
        figures = self._scorer.figures(drawn[: len(taken)])
        if settings.num_generations > 1:
            signals = list(map(_has_signal, self._groups(taken)))
            figures["groups_with_signal"] = float(np.mean(signals))
        if settings.dynamic_sampling:
            figures["sampled_groups"] = len(drawn) // settings.num_generations
        if settings.off_policy_steps:
            figures["staleness"] = step - self._begun.pop(step)
        return figures

    def wait_for_sampler(self) -> None:
        wait(self._ahead.values())

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown(wait=False, cancel_futures=True)

    def _episodes(self, step: int, prompts_at_once: int) -> Iterator[Episode]:
        settings = self._settings
        if not (settings.off_policy_steps or settings.dynamic_sampling):
            # A trainer with devices of its own starts on one part while the next is sampled.
            for rows in itertools.batched(self._begin(step), prompts_at_once):
                episodes = self._sample(list(rows))
                yield from self._scored(episodes, self._scorer.start(episodes, step - 1))
            return
        for later in range(step, min(step + settings.off_policy_steps, settings.steps) + 1):
            if later not in self._ahead:
                self._begun[later] = step
                self._ahead[later] = self._submit(later)
        episodes, scoring = self._ahead.pop(step).result()
        yield from self._scored(episodes, scoring) if scoring else episodes

    def _submit(self, step: int) -> Future[tuple[list[Episode], Results | None]]:
        if self._thread:
            return self._thread.submit(self._whole, step)
        done: Future[tuple[list[Episode], Results | None]] = Future()
        done.set_result(self._whole(step))
        return done

    def _begin(self, step: int) -> list[Row]:
        self._cluster.rollout.seed(self._cluster.get_rollout_config(Mode.TRAIN), self._seed, step)
        return self._rows.batch(step, self._settings.batch_size)

    def _whole(self, step: int) -> tuple[list[Episode], Results | None]:
        """Returns a step's episodes, and their scoring if that has only begun."""
        episodes = self._sample(self._begin(step))
        scoring = self._scorer.start(episodes, step - 1)
        if not self._settings.dynamic_sampling:
            return episodes, scoring
        return self._with_signal(step, self._scored(episodes, scoring)), None

    def _with_signal(self, step: int, episodes: list[Episode]) -> list[Episode]:
        """Samples other rows in place of those whose group has equal rewards, as DAPO does.

        They are drawn at random, so that a later step's rows do not depend on how many it took.
        """
        size = self._settings.batch_size
        known = min(len(self._rows), max(len(self._rows.first), step * size))
        rng = np.random.default_rng([self._seed, step])
        drawn = self._drawn[step] = list(episodes)
        for _ in range(self._settings.max_num_gen_batches - 1):
            if sum(map(_has_signal, self._groups(drawn))) >= size:
                break
            more = self._sample([self._rows[n] for n in rng.choice(known, size, replace=False)])
            drawn += self._scored(more, self._scorer.start(more, step - 1))
        groups = sorted(self._groups(drawn), key=_has_signal, reverse=True)
        return list(itertools.chain(*groups[:size]))

    def _groups(self, episodes: list[Episode]) -> Iterator[tuple[Episode, ...]]:
        return itertools.batched(episodes, self._settings.num_generations)

    def _sample(self, rows: list[Row]) -> list[Episode]:
        settings = self._settings
        episodes = []
        for some in itertools.batched(rows, settings.rollout_micro_batch_size or len(rows)):
            repeated = [row for row in some for _ in range(settings.num_generations)]
            episodes += self._sampler.episodes(repeated, self._cluster.sample)
        if buffer := settings.overlong_buffer_length:
            for episode in episodes:
                room = self._sampler.end(episode) - len(episode.prompt) - len(episode.tokens)
                excess = max(buffer - room, 0)
                episode.rewards[OVERLONG] = -settings.overlong_buffer_penalty * excess / buffer
        return episodes

    def _scored(self, episodes: list[Episode], scoring: Results) -> list[Episode]:
        with self._cluster.clock.timing("reward"):
            self._scorer.finish(episodes, scoring)
        return episodes


def _has_signal(group: tuple[Episode, ...]) -> bool:
    """A penalty for length is no signal by itself: all answers may still be wrong."""
    return bool(np.ptp([each.reward - each.rewards.get(OVERLONG, 0) for each in group]) > 1e-9)
