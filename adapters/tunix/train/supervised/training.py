"""The steps of SFT, DPO and distillation."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from maxtext_vllm.adapters.tunix.packed import update
from maxtext_vllm.adapters.tunix.packed.clock import Clock
from maxtext_vllm.adapters.tunix.packed.models import parts_of, trained_kind
from maxtext_vllm.adapters.tunix.train.data.examples import Example
from maxtext_vllm.adapters.tunix.train.progress import Figures
from maxtext_vllm.adapters.tunix.train.supervised.objectives import Objective, Sums
from maxtext_vllm.compat.tunix.precision import widen_trained
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.training.parts import Parts
from maxtext_vllm.training.scorer import PackedScorer
from maxtext_vllm.utils.placement import moved


class Trainer:
    """Holds what a checkpoint saves, as Tunix's trainers do."""

    def __init__(
        self, model: Any, transformation: optax.GradientTransformation, mesh: Mesh
    ) -> None:
        widen_trained(model)
        _place(model, mesh)
        self.model = model
        self.optimizer = nnx.Optimizer(model, transformation, wrt=trained_kind(model))
        _place(self.optimizer, mesh)


def _place(module: Any, mesh: Mesh) -> None:
    """Puts on the mesh what was made on one device, such as a count or a new adapter."""
    for _, variable in nnx.to_flat_state(nnx.state(module)):
        array = variable.get_raw_value()
        if isinstance(array, jax.Array) and not isinstance(array.sharding, NamedSharding):
            variable.set_raw_value(moved(np.asarray(array), NamedSharding(mesh, jax.P())))


@dataclasses.dataclass(frozen=True)
class Steps:
    trainer: Trainer
    objective: Objective
    scorer: PackedScorer
    clock: Clock

    def gradient(self, examples: Sequence[Example]) -> Callable[[], Figures]:
        """Computes a step's gradient, and returns the function that applies it."""
        model = self.trainer.model
        parts = parts_of(model)
        gradients = self.scorer.zero_gradients(parts)
        sums = self._measure(parts, examples, gradients)
        with self.clock.timing("forward_backward"):
            jax.block_until_ready(gradients)

        def apply() -> Figures:
            with self.clock.timing("optimizer"):
                norm = update.apply(model, self.trainer.optimizer, parts, gradients, sums.weight)
            state = self.trainer.optimizer.opt_state
            return _means([sums]) | {
                "tokens": sum(int(each.trained.sum()) for e in examples for each in e.sequences),
                "gradient_norm": float(norm),
                "learning_rate": float(state.hyperparams["learning_rate"][...]),
            }

        return apply

    def evaluate(self, examples: Sequence[Example], batch_size: int) -> Figures:
        batches = itertools.batched(examples, batch_size)
        parts = parts_of(self.trainer.model)
        return _means([self._measure(parts, batch, None) for batch in batches])

    def _measure(self, parts: Parts, examples: Sequence[Example], gradients: Any) -> Sums:
        try:
            return self.objective(parts, examples, gradients)
        except FloatingPointError as error:
            raise ConfigError(f"{error} Lower learning_rate.") from None


def _means(parts: list[Sums]) -> Figures:
    count = sum(each.weight for each in parts)
    return {name: sum(each.figures[name] for each in parts) / count for name in parts[0].figures}
