"""A reward model that `vllm serve` runs, as a reward function."""

import dataclasses
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx

from maxtext_vllm.adapters.tunix.train.rewards.arguments import Completion
from maxtext_vllm.adapters.tunix.train.rewards.functions import Result
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError

KEY = "MAXTEXT_VLLM_REWARD_API_KEY"


def is_address(name: str) -> bool:
    return name.startswith(("http://", "https://"))


@dataclasses.dataclass(frozen=True)
class ServedReward:
    """`name` is the server's address. It applies its own chat template."""

    name: str
    config: Config

    def check(self, completion: Completion) -> None:
        if completion.row.pictures:
            raise ConfigError(
                f"{completion.row.place} has an image, and the reward model at {self.name} takes "
                "none. Call it from a reward function, with the texts that it should judge."
            )

    def __call__(self, completions: Sequence[Completion], step: int) -> Result:
        headers = {"Authorization": f"Bearer {key}"} if (key := os.environ.get(KEY)) else {}
        options = {"headers": headers, "timeout": self.config.reward_worker_timeout_seconds}
        with (
            httpx.Client(transport=httpx.HTTPTransport(retries=3), **options) as client,
            ThreadPoolExecutor(min(self.config.max_concurrency, 64)) as pool,
        ):
            return Result(list(pool.map(lambda each: self._score(client, each), completions)))

    def _score(self, client: httpx.Client, completion: Completion) -> float:
        body: dict[str, Any] = {"input": completion.row.prompt + completion.text}
        if self.config.use_chat_template and not self.config.dataset_processor_path:
            body = {"messages": completion.prompt_messages + completion.messages}
        try:
            url = f"{self.name.rstrip('/')}/classify"
            answer = client.post(url, json=body | {"use_activation": False})
            if answer.is_error:
                raise ValueError(f"HTTP {answer.status_code}: {answer.text:.300}")
            (score,) = answer.json()["data"][0]["probs"]
            return float(score)
        except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
            raise ConfigError(
                f"The reward model at {self.name} gave no score for {completion.row.place}: "
                f"{error}. It must serve a model with one label, and its key goes in {KEY}."
            ) from None
