"""Tokens from logits, with MaxText's strategies and any kind of JAX key."""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from maxtext_vllm.config import Config, make_config
from maxtext_vllm.prompts import sampling_options
from maxtext_vllm.runtime.sampler import Draw, Scorer, key_words, sample
from maxtext_vllm.runtime.sampling_ops import Logits

_SETTINGS = {
    "algorithm": "decode_sampling_strategy",
    "nucleus_topp": "decode_sampling_nucleus_p",
    "temperature": "decode_sampling_temperature",
    "topk": "decode_sampling_top_k",
}
_NOT_IMPLEMENTED = """
    audio_masks audio_values image_masks images mrope_deltas positions sampler video_grid_thw
    video_masks videos
""".split()


class Chooser:
    def __init__(self, config: Config) -> None:
        self._given = {name: getattr(config, name) for name in _SETTINGS.values()}
        self._options, self._scores = sampling_options(config), config.return_log_prob
        self._seeds = np.random.default_rng(0)
        self.scorer = Scorer(0)

    def reseed(self, rng: Any) -> None:
        self._seeds = np.random.default_rng(key_words(rng))

    def draws(self, rng: Any, overrides: dict[str, Any]) -> "functools.partial[Draw]":
        """Called with a row and a position, so that a key used twice still draws afresh."""
        for name in _NOT_IMPLEMENTED:
            if overrides.pop(name, None) is not None:
                raise ValueError(f"{name} is not implemented. Leave it out, or None.")
        for name in overrides.keys() - _SETTINGS.keys():
            raise TypeError(f"{name} is not an argument here. The options are {list(_SETTINGS)}.")
        changes = {
            _SETTINGS[k]: np.asarray(v).item() for k, v in overrides.items() if v is not None
        }
        options = sampling_options(make_config(self._given | changes)) if changes else self._options
        words = [int(self._seeds.integers(2**63))] if rng is None else key_words(rng)
        return functools.partial(_draw, options, words)

    def choose(self, logits: Logits, draws: Sequence[Draw]) -> tuple[np.ndarray, np.ndarray]:
        """Tokens, and with `return_log_prob` their log-probabilities before any temperature."""
        tokens, _ = sample(logits, draws)
        logps = (
            self.log_probs(logits, tokens) if self._scores else np.zeros(len(logits), np.float32)
        )
        return np.asarray(tokens)[: len(draws)], logps[: len(draws)]

    def log_probs(self, logits: Logits, tokens: jax.Array | np.ndarray) -> np.ndarray:
        return np.asarray(self.scorer.score(self.scorer.values(logits), tokens, 0).values)[:, 0]


def _draw(options: dict[str, Any], words: list[int], row: int, position: int) -> Draw:
    digest = hashlib.blake2b(repr((words, row)).encode(), digest_size=8).digest()
    return Draw(**options, seed=int.from_bytes(digest), counter=position)
