"""Samples episodes: one turn, or with an environment as many as it asks for."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tunix.rl.rollout.base_rollout import RolloutOutput

from maxtext_vllm.adapters.tunix.train.data.lengths import Lengths
from maxtext_vllm.adapters.tunix.train.data.messages import Messages
from maxtext_vllm.adapters.tunix.train.data.prompts import PromptMaker, Row
from maxtext_vllm.adapters.tunix.train.rewards.arguments import Completion
from maxtext_vllm.adapters.tunix.train.rl.environments import Environments
from maxtext_vllm.adapters.tunix.train.rollout import Rollout
from maxtext_vllm.errors import ConfigError

ENVIRONMENT = "environment"

type Generate = Callable[[list[list[int]]], RolloutOutput]


@dataclasses.dataclass
class Episode:
    """`tokens` follow the prompt. Those that were not `sampled` are the environment's."""

    row: Row
    prompt: list[int]
    tokens: list[int] = dataclasses.field(default_factory=list)
    sampled: list[bool] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    experts: np.ndarray | None = None
    text: str = ""
    turns: Messages = dataclasses.field(default_factory=list)
    rewards: dict[str, float] = dataclasses.field(default_factory=dict)  # NaN if one abstained.
    reward: float = math.nan
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def completion(self) -> Completion:
        return Completion(self.row, self.text, self.tokens, self.turns)

    @property
    def listed(self) -> dict[str, Any]:
        """Returns its line in a file of completions."""
        parts = {name: None if math.isnan(each) else each for name, each in self.rewards.items()}
        texts = {"prompt": self.row.prompt, "completion": self.text}
        texts |= {"place": self.row.place} if self.row.pictures else {}  # Prompts may all be equal.
        return self.extras | texts | {"reward": self.reward, "rewards": parts}

    def extend(self, tokens: Sequence[int], text: str, logprobs: Any, sampled: bool) -> None:
        self.tokens += tokens
        self.text += text
        self.sampled += [sampled] * len(tokens)
        self.logprobs += [0.0] * len(tokens) if logprobs is None else list(logprobs)


@dataclasses.dataclass(frozen=True)
class Sampler:
    rollout: Rollout
    prompts: PromptMaker
    lengths: Lengths
    environments: Environments | None

    def episodes(self, rows: Sequence[Row], generate: Generate) -> list[Episode]:
        """All take their turns in step, so that the samples do not depend on any timing."""
        distinct = {row.key: row for row in rows}.items()
        encoded = {key: self.prompts.ids(r.prompt, r.pictures, r.place) for key, r in distinct}
        episodes = [Episode(row, encoded[row.key]) for row in rows]
        if self.environments is None:
            self._take_turns(episodes, generate)
            return episodes
        with self.environments.opened(rows) as (session, openings):
            for episode, opening in zip(episodes, openings, strict=True):
                episode.rewards[ENVIRONMENT] = 0.0
                if opening is not None:
                    episode.prompt = self._opening(episode.row, opening)
            live = dict(enumerate(episodes))
            while live:
                self._take_turns(list(live.values()), generate)
                actions = {n: episode.turns[-1]["content"] for n, episode in live.items()}
                for number, (observation, reward, done) in session.step(actions).items():
                    live[number].rewards[ENVIRONMENT] += reward
                    if done or not self._observe(live[number], observation):
                        del live[number]
            for episode, reward in zip(episodes, session.final_rewards(), strict=True):
                episode.rewards[ENVIRONMENT] += reward
        return episodes

    def end(self, episode: Episode) -> int:
        """Returns the most tokens that it may have, with its prompt."""
        return min(self.lengths.total, len(episode.prompt) + self.lengths.completion)

    def _end_text(self, episode: Episode) -> str:
        """Returns the end token that the last turn closed with, if any."""
        tokens = self.rollout.tokens
        return tokens.decode(episode.tokens[-1:]) if episode.tokens[-1] in tokens.ends else ""

    def _take_turns(self, episodes: list[Episode], generate: Generate) -> None:
        self.rollout.ends_at = list(map(self.end, episodes))
        output = generate([episode.prompt + episode.tokens for episode in episodes])
        for n, episode in enumerate(episodes):
            logprobs = output.logprobs[n] if output.logprobs else None
            episode.extend(output.tokens[n].tolist(), "", logprobs, sampled=True)
            text = output.text[n].removesuffix(self._end_text(episode))
            episode.text += text
            episode.turns.append({"role": "assistant", "content": text})
            episode.experts = output.routed_experts[n] if output.routed_experts else None

    def _opening(self, row: Row, opening: str | Messages) -> list[int]:
        ids = self.prompts.encode(self.prompts.text(opening, row.columns, row.place))
        if len(ids) > self.lengths.prompt:
            raise ConfigError(
                f"The environment's first observation for {row.place} has {len(ids)} tokens, and a "
                f"prompt may have {self.lengths.prompt}. Raise max_prefill_predict_length."
            )
        return ids

    def _observe(self, episode: Episode, observation: str | Messages) -> bool:
        """Adds the environment's answer, and returns whether there is room for a turn after it."""
        assert self.environments is not None
        text, messages = self.environments.written(observation, episode.row)
        tokens = self.rollout.tokens.encode_words(text.removeprefix(self._end_text(episode)))
        if len(episode.prompt) + len(episode.tokens) + len(tokens) >= self.end(episode):
            return False
        episode.extend(tokens, text, None, sampled=False)
        episode.turns += messages
        return True
