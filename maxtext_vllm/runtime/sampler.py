"""Sampling on the device, with vLLM's options in vLLM's order."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

from maxtext_vllm.runtime import sampling_ops as ops
from maxtext_vllm.runtime.batching import Buckets
from maxtext_vllm.runtime.sampling_ops import Logits, Scores

_EDITS_PER_CALL = 2048


class Edits(NamedTuple):
    """Changes to distinct tokens' logits. `amounts` has the rows of `sampling_ops.edit`."""

    tokens: np.ndarray
    amounts: np.ndarray


@dataclasses.dataclass(frozen=True)
class Draw:
    """How to choose one row's token. The same `seed` and `counter` give the same randomness."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    counter: int = 0
    allowed: np.ndarray | None = None
    edits: Edits | None = None

    @property
    def truncates(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)


def key_words(seed: Any) -> list[int]:
    """The numbers in a seed: an integer, or a JAX key of any generator, typed or raw."""
    if isinstance(seed, jax.Array) and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key):
        seed = jax.random.key_data(seed)
    return [int(word) % 2**64 for word in np.asarray(seed).flat]


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def sample(logits: Logits, draws: Sequence[Draw]) -> tuple[Int[Array, " rows"], Logits]:
    """A token for each leading row, and the logits that it was drawn from."""
    rows, vocab = logits.shape
    draws = [*draws, *[Draw()] * (rows - len(draws))]
    if any(draw.allowed is not None for draw in draws):
        everything = np.full(mask_words(vocab), 0xFFFFFFFF, np.uint32)
        masks = [everything if draw.allowed is None else draw.allowed for draw in draws]
        logits = ops.mask(logits, np.stack(masks))
    if edits := {row: draw.edits for row, draw in enumerate(draws) if draw.edits is not None}:
        logits = _edit(logits, edits)
    random = np.array([draw.temperature > 0 for draw in draws])
    if not random.any():
        return ops.greedy(logits), logits
    if any(draw.temperature not in (0, 1) for draw in draws):
        logits = ops.heat(logits, np.array([draw.temperature or 1 for draw in draws], np.float32))
    if any(draw.truncates for draw in draws):
        cuts = [
            (d.min_p, d.top_k if d.top_k < vocab else 0, d.top_p) if d.truncates else (0, 0, 1)
            for d in draws
        ]
        logits = ops.truncate(logits, *np.array(cuts, np.float32).T)
    keys = [(draw.seed >> 32 & 0xFFFFFFFF, draw.seed & 0xFFFFFFFF, draw.counter) for draw in draws]
    return ops.draw(logits, np.array(keys, np.uint32), random), logits


def _edit(logits: Logits, edits: dict[int, Edits]) -> Logits:
    places = np.hstack([[np.full(len(e.tokens), row), e.tokens] for row, e in edits.items()])
    padding = (0, 0), (0, -places.shape[1] % _EDITS_PER_CALL)
    places = np.pad(places, padding, constant_values=len(logits)).astype(np.int32)
    amounts = np.pad(np.hstack([e.amounts for e in edits.values()]), padding).astype(np.float32)
    for start in range(0, places.shape[1], _EDITS_PER_CALL):
        part = slice(start, start + _EDITS_PER_CALL)
        logits = ops.edit(logits, places[:, part], amounts[:, part])
    return logits


class Scorer:
    """Log-probabilities, or logits, of given tokens and of up to `most` likeliest ones."""

    def __init__(self, most: int, *, normalize: bool = True) -> None:
        self._widths = Buckets(tuple(sorted({min(most, n) for n in (0, 32, 256, 2048, most)})))
        self._normalize = normalize

    def values(self, logits: Logits) -> Logits:
        return ops.log_softmax(logits) if self._normalize else logits

    def score(self, values: Logits, tokens: Array | np.ndarray, best: int) -> Scores:
        """The result may have more columns than were asked for."""
        return ops.score(values, tokens, self._widths.fit(best))

    def warm_up(self, logits: Logits) -> None:
        """Compiles every stage of sampling and scoring for logits of this shape."""
        everything = np.full(mask_words(logits.shape[1]), 0xFFFFFFFF, np.uint32)
        edits = Edits(np.zeros(1, np.int32), np.ones((3, 1)))
        sample(logits, [Draw(0.5, top_p=0.5, allowed=everything, edits=edits)])
        tokens, _ = sample(logits, [Draw()])
        for width in self._widths.sizes:
            for given in tokens, np.zeros(len(logits), np.int32):  # Sampled, or from a prompt.
                jax.block_until_ready(self.score(self.values(logits), given, width))
