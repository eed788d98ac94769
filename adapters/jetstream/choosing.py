"""Chooses tokens from logits, with MaxText's strategies and any kind of JAX key."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from maxtext_vllm.config import Config, make_config
from maxtext_vllm.prompts import sampling_options
from maxtext_vllm.runtime.sampling.sampler import Sampler, SamplingParameters, key_words
from maxtext_vllm.runtime.sampling.sampling_ops import Logits
from maxtext_vllm.utils.call_queue import Call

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
        self._options = sampling_options(config)
        self._num_logprobs = 0 if config.return_log_prob else None
        self.key: Any = None  # Each call that is given none takes a seed from it, and moves it on.
        self._unused_seeds: list[int] = []  # Of calls that were taken back.

    def reseed(self, rng: Any) -> None:
        self.key = rng
        self._unused_seeds.clear()

    def parameters(
        self, call: Call, rng: Any, overrides: dict[str, Any]
    ) -> Callable[[int, int], SamplingParameters]:
        """Returns a function from a row and a position to their sampling parameters.

        The draw depends on both, so that a key that is used twice still draws afresh.
        """
        for name in _NOT_IMPLEMENTED:
            if overrides.pop(name, None) is not None:
                raise ValueError(f"{name} is not implemented. Leave it out, or None.")
        if unknown := overrides.keys() - _SETTINGS.keys():
            raise TypeError(
                f"{min(unknown)} is not an argument here. The options are {list(_SETTINGS)}."
            )
        changes = {
            _SETTINGS[k]: np.asarray(v).item() for k, v in overrides.items() if v is not None
        }
        options = sampling_options(make_config(self._given | changes)) if changes else self._options
        words = [self._next_seed(call)] if rng is None else key_words(rng)
        return functools.partial(_parameters, options, words)

    def _next_seed(self, call: Call) -> int:
        unused = self._unused_seeds
        if unused:
            seed = unused.pop()
        else:
            draws = np.random.default_rng(0 if self.key is None else key_words(self.key))
            seed = int(draws.integers(2**63))
            self.key = draws.integers(2**32, size=2, dtype=np.uint32)
        call.on_undo(unused.append, seed)
        return seed

    def choose(
        self, sampler: Sampler, logits: Logits, parameters: Sequence[SamplingParameters]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the sampled tokens, and their log-probabilities before any temperature.

        Without `return_log_prob`, the log-probabilities are zeros.
        """
        output = sampler.sample(logits, parameters, num_logprobs=self._num_logprobs)
        logps = np.zeros(len(logits), np.float32)
        if output.scores is not None:
            logps = np.asarray(output.scores.values)[:, 0]
        return np.asarray(output.tokens)[: len(parameters)], logps[: len(parameters)]


def _parameters(
    options: dict[str, Any], words: list[int], row: int, position: int
) -> SamplingParameters:
    digest = hashlib.blake2b(repr((words, row)).encode(), digest_size=8).digest()
    return SamplingParameters(**options, seed=int.from_bytes(digest), counter=position)
