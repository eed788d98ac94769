"""The losses of SFT, DPO and distillation, on packed examples."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy.special import expit, log_expit

from maxtext_vllm.adapters.tunix.packed.clock import Clock
from maxtext_vllm.adapters.tunix.packed.models import parts_of
from maxtext_vllm.adapters.tunix.train.data.examples import Example
from maxtext_vllm.training import distillation
from maxtext_vllm.training.parts import Gradients, Parts
from maxtext_vllm.training.samples import Batch, Scores
from maxtext_vllm.training.scorer import PackedScorer


class Sums(NamedTuple):
    """Each figure, and the gradient, is still to be divided by `weight`."""

    weight: int
    figures: dict[str, float]


class Objective(Protocol):
    def __call__(
        self, parts: Parts, examples: Sequence[Example], gradients: Gradients | None
    ) -> Sums:
        """Measures the model, and adds to `gradients`, if given."""


def batch_of(examples: Sequence[Example], groups: int) -> Batch:
    """Deals the examples into groups. What a group's sequences begin with is computed once."""
    sequences = [each for example in examples for each in example.sequences]
    lengths = np.array([len(each.ids) for each in sequences])
    real = np.arange(lengths.max()) < lengths[:, None]
    tokens, trained = np.zeros(real.shape, np.int32), np.zeros(real.shape, bool)
    tokens[real], trained[real] = map(np.concatenate, zip(*sequences, strict=True))
    owners = np.repeat(range(len(examples)), [len(example.sequences) for example in examples])
    return Batch(tokens[:, :0], tokens, real, scored=trained, groups=owners % groups)


def _batch_and_target_count(parts: Parts, examples: Sequence[Example]) -> tuple[Batch, int]:
    """Returns a batch with only as many groups as the devices need, and its count of targets."""
    batch = batch_of(examples, 1 if parts.mesh.size == 1 else 2 * parts.mesh.size)
    return batch, int(np.asarray(batch.scored).sum())


def _as_slopes(by_logprob: Any, batch: Batch) -> Scores:
    slopes = (by_logprob * batch.scored).astype(np.float32)
    return Scores(slopes, np.zeros_like(slopes))


def _scores(
    scorer: PackedScorer,
    parts: Parts,
    batch: Batch,
    slopes: Callable[[Scores], Scores],
    guess: Scores,
    gradients: Gradients | None,
) -> Scores:
    """Scores the batch, and adds to `gradients`, if given."""
    if gradients is None:
        return scorer.scores(parts, batch, 1.0)
    return scorer.add_gradient(parts, batch, 1.0, slopes, guess, gradients)


@dataclasses.dataclass(frozen=True)
class Imitation:
    """The mean cross-entropy of the trained tokens."""

    scorer: PackedScorer
    clock: Clock

    def __call__(
        self, parts: Parts, examples: Sequence[Example], gradients: Gradients | None
    ) -> Sums:
        batch, count = _batch_and_target_count(parts, examples)
        slopes = _as_slopes(-1.0, batch)
        guess = Scores.zeros(batch.completions.shape)
        with self.clock.timing("forward_backward"):
            scores = _scores(self.scorer, parts, batch, lambda _: slopes, guess, gradients)
        return Sums(count, {"loss": -float(scores.logprobs.sum(dtype=float))})


@dataclasses.dataclass(frozen=True)
class Preference:
    """DPO's loss, as the mean over pairs."""

    scorer: PackedScorer
    clock: Clock
    reference: Any
    beta: float
    smoothing: float

    def __call__(
        self, parts: Parts, examples: Sequence[Example], gradients: Gradients | None
    ) -> Sums:
        batch = batch_of(examples, len(examples))
        with self.clock.timing("reference"):
            reference = self.scorer.scores(parts_of(self.reference), batch, 1.0)

        def margins(scores: Scores) -> np.ndarray:
            gains = (scores.logprobs - reference.logprobs).sum(axis=1, dtype=float)
            return np.asarray(self.beta * (gains[0::2] - gains[1::2]))

        def slopes(scores: Scores) -> Scores:
            by_margin = expit(margins(scores)) - (1 - self.smoothing)
            return _as_slopes(np.outer(by_margin, [self.beta, -self.beta]).reshape(-1, 1), batch)

        with self.clock.timing("forward_backward"):
            scores = _scores(self.scorer, parts, batch, slopes, reference, gradients)
        found = margins(scores)
        losses = -(1 - self.smoothing) * log_expit(found) - self.smoothing * log_expit(-found)
        sums = {"loss": losses, "accuracy": (1 + np.sign(found)) / 2, "margin": found}
        return Sums(len(examples), {name: float(each.sum()) for name, each in sums.items()})


@dataclasses.dataclass(frozen=True)
class Distillation:
    """The mean over the trained tokens of MaxText's loss, or of the reverse divergence."""

    scorer: PackedScorer
    clock: Clock
    teacher: Any
    objective: distillation.Objective

    def __call__(
        self, parts: Parts, examples: Sequence[Example], gradients: Gradients | None
    ) -> Sums:
        batch, count = _batch_and_target_count(parts, examples)
        teacher = distillation.Teacher(parts_of(self.teacher), self.objective)
        with self.clock.timing("forward_backward"):
            losses = self.scorer.distil(parts, batch, teacher, gradients)
        return Sums(count, {name: float(value) for name, value in losses._asdict().items()})
