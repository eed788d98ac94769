"""Tunix's trainer, with its step computed on packs. It keeps its loop, loss and optimizer."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import pxla
from tunix.rl.trainer import Trainer
from tunix.sft.peft_trainer import GradientAccumulator
from tunix.sft.sharding_utils import get_sharding
from tunix.sft.utils import is_weighted_metric, weighted_metric_mean

from maxtext_vllm.adapters.tunix.packed import update
from maxtext_vllm.adapters.tunix.packed.clock import Clock
from maxtext_vllm.adapters.tunix.packed.loss import ScoredLoss
from maxtext_vllm.adapters.tunix.packed.models import parts_of, stays_padded
from maxtext_vllm.training.parts import Gradients
from maxtext_vllm.training.samples import Scores
from maxtext_vllm.training.scorer import PackedScorer
from maxtext_vllm.utils.placement import moved, on_host


class PackedTrainer(Trainer):
    """A loss that needs more of the model than its scores gets Tunix's own step.

    It is refused if the user has given `options`, which only the packed step honours.
    """

    def __init__(
        self, *, scorer: PackedScorer, clock: Clock, options: Sequence[str] = (), **arguments: Any
    ) -> None:
        super().__init__(**arguments)
        self._scorer = scorer
        self._clock = clock
        self._options = options
        self._losses: dict[Callable[..., Any], ScoredLoss | None] = {}
        self._accumulated: tuple[Gradients, float] | None = None
        self._skip_jit = False
        self.report_agreement: Callable[[dict[str, Any]], None] | None = None

    def clear_jit_cache(self) -> None:
        super().clear_jit_cache()
        self._losses = {}

    def train(
        self, train_ds: Any, eval_ds: Any = None, skip_jit: bool = False, **rest: Any
    ) -> None:
        self._skip_jit = skip_jit
        super().train(train_ds, eval_ds, True, **rest)  # Or it would look into its own `jit`.

    def _prepare_inputs(self, example: Any) -> Any:
        """Marks an example as whole. Across hosts Tunix would take it for one host's part."""
        example = super()._prepare_inputs(example)
        mesh = pxla.thread_resources.env.physical_mesh
        if mesh.empty or not mesh.is_multi_process:
            return example
        axes = jax.P(*self.config.data_sharding_axis)
        return jax.tree.map(lambda x: moved(on_host(x), get_sharding(x, mesh, axes)), example)

    def jit_train_and_eval_step(self, skip_jit: bool = False, cache_nnx_graph: bool = False) -> Any:
        padded = functools.partial(super().jit_train_and_eval_step, self._skip_jit, cache_nnx_graph)

        def train_step(example: Any, is_update_step: jax.Array) -> Any:
            if loss := self._scored(self.loss_fn, example):
                return self._packed_step(loss, loss.placed(example), bool(is_update_step))
            self._hold_tunixs_gradients(self.config.gradient_accumulation_steps not in (None, 1))
            with self._clock.timing("forward_backward"):
                return padded()[0](example, is_update_step=is_update_step)

        def eval_step(example: Any) -> Any:
            if not (loss := self._scored(self.eval_loss_fn, example)):
                return padded()[1](example)
            example = loss.placed(example)
            scores = self._scorer.scores(parts_of(self.model), *loss.question(example))
            return loss.slopes_and_outcome(scores, example)[1][:2]

        return train_step, eval_step

    def _post_process_train_step(self, aux: Any) -> None:
        super()._post_process_train_step(aux)
        if self.report_agreement and "sampler_trainer/logp_diff_max" in aux:
            metrics = {
                name: (value, weighted_metric_mean)
                if is_weighted_metric(value)
                else (float(value), self.rl_metrics_to_log.get(name, np.mean))
                for name, value in aux.items()
                if name.startswith("sampler_")
            }
            self.report_agreement(metrics)

    def _scored(self, loss_fn: Callable[..., Any], example: Any) -> ScoredLoss | None:
        if loss_fn not in self._losses:
            self._shard_optimizer(pxla.thread_resources.env.physical_mesh)
            loss = ScoredLoss(self, loss_fn)
            try:
                loss.question(loss.placed(example))
                self._losses[loss_fn] = loss
            except Exception as error:  # If the loss itself is at fault, Tunix's step says so.
                known = isinstance(error, NotImplementedError)
                reason = error if known else "it needs more than compute_per_token_logps"
                stays_padded("loss", str(reason), self._options)
                self._losses[loss_fn] = None
        return self._losses[loss_fn]

    def _hold_tunixs_gradients(self, wanted: bool) -> None:
        """Allocates or frees the accumulator of Tunix's step, which is as large as the weights."""
        if wanted != bool(self.grad_accumulator.grads):  # type: ignore[has-type]
            kind = self.optimizer.wrt
            self.grad_accumulator = GradientAccumulator(self.model, kind, allocate_grads=wanted)

    def _packed_step(self, loss: ScoredLoss, example: Any, updates: bool) -> Any:
        self._hold_tunixs_gradients(False)
        parts = parts_of(self.model)
        with self._clock.timing("forward_backward"):
            batch, temperature = loss.question(example)
            earlier, self._accumulated = self._accumulated, None
            gradients, weight = earlier or (self._scorer.zero_gradients(parts), 0.0)
            guess = Scores.zeros(batch.completions.shape)
            old: Any = getattr(example, "old_per_token_logps", None)
            if np.shape(old) == batch.completions.shape:  # Or every ratio would seem clipped.
                guess = guess._replace(logprobs=old)

            def slopes(scores: Scores) -> Scores:
                return loss.slopes_and_outcome(scores, example)[0]

            scores = self._scorer.add_gradient(parts, batch, temperature, slopes, guess, gradients)
            _, outcome = loss.slopes_and_outcome(scores, example)
            weight += float(outcome.weight)
            jax.block_until_ready(gradients)
        if not updates:
            self._accumulated = gradients, weight
            return outcome.loss, outcome.aux, jnp.float32(0)
        with self._clock.timing("optimizer"), self._scorer.lock:
            norm = update.apply(self.model, self.optimizer, parts, gradients, weight)
        return outcome.loss, outcome.aux, norm
