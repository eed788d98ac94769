"""The head's programs: the scores of a chunk of tokens, and their gradient.

On one CPU they go through the vocabulary in tiles, whose logits stay in the processor's caches.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from maxtext_vllm.model.transformer import Transformer
from maxtext_vllm.training.parts import Arrays
from maxtext_vllm.training.samples import Scores
from maxtext_vllm.training.stages import Stage
from maxtext_vllm.utils.integers import cdiv

_LEAST_LOGIT = -1e9  # As in Tunix. It keeps a token that is never predicted from giving NaN.
_TILE = 2048


class Head(NamedTuple):
    """The head's inputs, for a chunk of the tokens that are predicted."""

    hidden: Float[Array, "chunk embed"]
    targets: Int[Array, " chunk"]
    temperature: Float[Array, ""]


class Softmax(NamedTuple):
    scores: Scores
    log_total: Float[Array, " chunk"]


class _Tiles:
    """Cuts the head's matrix along the vocabulary. The last tile may overlap the one before."""

    def __init__(self, stage: Stage, arrays: Arrays) -> None:
        self._stage = stage
        self._arrays = arrays
        self._matrix, self._axis, self._size = stage.structure.call(_matrix_of, arrays)
        mesh = stage.placement.mesh
        tiled = mesh.size == 1 and mesh.devices.flat[0].platform == "cpu"
        self._width = min(_TILE, self._size) if tiled and self._matrix is not None else self._size
        self.count = cdiv(self._size, self._width)

    def _first(self, tile: Any) -> Array:
        return jnp.minimum(tile * self._width, self._size - self._width)

    def ids(self, tile: Any) -> Array:
        """Returns the tile's tokens, with -1 for those that an earlier tile has."""
        ids = self._first(tile) + jnp.arange(self._width)
        return jnp.where(ids < tile * self._width, -1, ids)

    def cut(self, tile: Any, arrays: list[Array], like: list[Array]) -> list[Array]:
        """Cuts the one of `arrays` that is in the matrix's place in `like`."""
        return [
            jax.lax.dynamic_slice_in_dim(array, self._first(tile), self._width, self._axis)
            if each is self._matrix and self.count > 1
            else array
            for array, each in zip(arrays, like, strict=True)
        ]

    def put_back(self, tile: Any, wholes: list[Array], parts: list[Array]) -> list[Array]:
        return [
            jax.lax.dynamic_update_slice_in_dim(whole, part, self._first(tile), self._axis)
            if part.shape != whole.shape
            else part
            for whole, part in zip(wholes, parts, strict=True)
        ]

    def logits(self, tile: Any, trained: list[Array], hidden: Array) -> Array:
        """`trained` has been cut."""
        frozen = self.cut(tile, self._arrays.frozen, self._arrays.frozen)

        def logits(ends: Transformer) -> Array:
            return ends.logits(ends.decoder.final_norm(hidden), first_id=self._first(tile))

        return self._stage.structure.call(logits, Arrays(trained, frozen))

    def scan[Carry, T](self, step: Callable[[Carry, Any], tuple[Carry, T]], start: Carry) -> Any:
        return jax.lax.scan(step, start, jnp.arange(self.count), unroll=self.count == 1)


def _matrix_of(ends: Transformer) -> tuple[Array | None, int, int]:
    """Returns the head's matrix if it is a plain one, and the vocabulary's axis and size."""
    vocab = ends.config.vocab
    if vocab.tied:
        return ends.token_embedder.embedding.get_value(), 0, vocab.size
    leaves = jax.tree.leaves(ends.decoder.logits_dense)
    return leaves[0] if len(leaves) == 1 else None, 1, vocab.size


def head(stage: Stage, arrays: Arrays, inputs: Head) -> Softmax:
    tiles = _Tiles(stage, arrays)

    def sums(_: None, tile: Array) -> tuple[None, Any]:
        logits = tiles.logits(tile, tiles.cut(tile, arrays.trained, arrays.trained), inputs.hidden)
        ids = tiles.ids(tile)
        logits = jnp.where(ids < 0, -jnp.inf, logits / inputs.temperature)
        logits = jnp.maximum(logits, _LEAST_LOGIT)
        peak = logits.max(axis=1)
        gaps = logits - peak[:, None]
        weights = jnp.exp(gaps)
        own = jnp.where(ids == inputs.targets[:, None], logits, 0).sum(axis=1)
        return None, (peak, weights.sum(axis=1), (weights * gaps).sum(axis=1), own)

    _, (peaks, totals, spreads, own) = tiles.scan(sums, None)
    peak = peaks.max(axis=0)
    shares = jnp.exp(peaks - peak)
    total = (shares * totals).sum(axis=0)
    mean_gap = (shares * (spreads + (peaks - peak) * totals)).sum(axis=0) / total
    scores = Scores(own.sum(axis=0) - peak - jnp.log(total), jnp.log(total) - mean_gap)
    softmax = Softmax(scores, peak + jnp.log(total))
    return jax.lax.with_sharding_constraint(softmax, stage.placement.of_tokens)


def head_backward(
    stage: Stage,
    gradients: list[Array],
    arrays: Arrays,
    inputs: Head,
    softmax: Softmax,
    cotangents: Scores,
) -> tuple[list[Array], Array]:
    """Computes the logits again, and their cotangent in one pass over them."""
    tiles = _Tiles(stage, arrays)
    by_logprob, by_entropy = (x[:, None] / inputs.temperature for x in cotangents)

    def add(carry: tuple[list[Array], Array], tile: Array) -> tuple[Any, None]:
        totals, earlier = carry
        trained = tiles.cut(tile, arrays.trained, arrays.trained)
        logits, pull_back = jax.vjp(lambda *own: tiles.logits(tile, *own), trained, inputs.hidden)
        ids = tiles.ids(tile)
        logprobs = logits / inputs.temperature - softmax.log_total[:, None]
        logprobs = jnp.maximum(jnp.where(ids < 0, -jnp.inf, logprobs), _LEAST_LOGIT)
        surprise = logprobs + softmax.scores.entropies[:, None]
        slopes = (ids == inputs.targets[:, None]) * by_logprob
        more, own = pull_back(slopes - jnp.exp(logprobs) * (by_logprob + by_entropy * surprise))
        sums = stage.add(tiles.cut(tile, totals, arrays.trained), more)
        return (tiles.put_back(tile, totals, sums), earlier + own), None

    start = gradients, jnp.zeros(inputs.hidden.shape, jnp.float32)
    (gradients, earlier), _ = tiles.scan(add, start)
    earlier = earlier.astype(inputs.hidden.dtype)
    return gradients, jax.lax.with_sharding_constraint(earlier, stage.placement.of_tokens)
