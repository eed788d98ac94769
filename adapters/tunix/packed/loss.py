"""A trainer's loss, as a function of the scores that it asks the model for.

Tunix's policy losses reach the model through one call of `compute_per_token_logps`. Here that call
is answered with scores that were computed elsewhere. The loss sees Tunix's own padded arrays, and a
model that has shapes for weights, so that any other use of the model fails.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tunix.rl.common import decode_routed_experts_jax
from tunix.sft.utils import LossOutput

from maxtext_vllm.adapters.tunix.packed.models import batch_of
from maxtext_vllm.compat.jax.ambient_mesh import no_ambient_mesh
from maxtext_vllm.compat.tunix.scoring import answered_by
from maxtext_vllm.training.samples import Batch, Scores
from maxtext_vllm.utils.placement import on_host


class Outcome(NamedTuple):
    """What Tunix's trainer takes from a loss. The gradient is still to be divided by `weight`."""

    loss: jax.Array
    aux: Any
    weight: jax.Array


class ScoredLoss:
    def __init__(self, trainer: Any, loss_fn: Callable[..., Any]) -> None:
        self._loss_fn = loss_fn
        self._inputs_of = trainer.gen_model_input_fn
        self._has_aux = trainer._has_aux
        self._model = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), trainer.model)
        local = jax.tree.leaves(trainer.model)[0].sharding.addressable_devices
        self._device = min(local, key=lambda each: each.id)
        self._question = jax.jit(lambda example: self._run(None, example)[1][1])
        self._answer = jax.jit(jax.grad(self._run, has_aux=True))

    @no_ambient_mesh()
    def placed(self, example: Any) -> Any:
        """Puts an example on one device. Its arrays are small."""
        return jax.device_put(jax.tree.map(on_host, example), self._device)

    @no_ambient_mesh()
    def question(self, example: Any) -> tuple[Batch, float]:
        """Returns the batch that the loss wants scored, and the temperature."""
        *arrays, temperature = jax.device_get(self._question(example))
        return batch_of(*arrays), float(temperature)

    @no_ambient_mesh()
    def slopes_and_outcome(self, scores: Scores, example: Any) -> tuple[Scores, Outcome]:
        # A CPU would read the caller's arrays in place, and they are written to again.
        slopes, (outcome, _) = self._answer(Scores(*map(np.array, scores)), example)
        return jax.device_get(slopes), outcome

    def _run(self, scores: Scores | None, example: Any) -> tuple[Any, tuple[Outcome, Any]]:
        questions = []

        def answer(
            graphdef: Any,
            state: Any,
            prompt_tokens: jax.Array,
            completion_tokens: jax.Array,
            pad_id: int,
            eos_id: int,
            *,
            stop_gradient: bool = True,
            return_entropy: bool = False,
            temperature: float = 1.0,
            chunk_size: int = 0,
            routed_experts: jax.Array | None = None,
            token_mask: jax.Array | None = None,
            **others: Any,
        ) -> Any:
            if given := [name for name, value in others.items() if value is not None]:
                raise NotImplementedError(f"it passes {given[0]}")
            own = {id(leaf) for leaf in jax.tree.leaves(self._model)}
            if stop_gradient or {id(leaf) for leaf in jax.tree.leaves(state)} != own:
                raise NotImplementedError("it scores with other weights than those that it trains")
            if routed_experts is not None:
                routed_experts = decode_routed_experts_jax(routed_experts)
            rows = prompt_tokens, completion_tokens, pad_id, token_mask, routed_experts
            questions.append((*rows, temperature))
            found = scores or Scores.zeros(completion_tokens.shape)
            logprobs, entropies = map(jnp.asarray, found)
            return (logprobs, entropies) if return_entropy else logprobs

        with answered_by(answer):
            out = self._loss_fn(self._model, **self._inputs_of(example))
        if len(questions) != 1:
            raise NotImplementedError(f"it calls compute_per_token_logps {len(questions)} times")
        if isinstance(out, LossOutput):
            total = out.primary_loss
            outcome = Outcome(total.compute(), out, jnp.float32(total.denominator))
            return total.unreduced_sum, (outcome, questions[0])
        loss, aux = out if self._has_aux else (out, None)
        return loss, (Outcome(loss, aux, jnp.float32(1)), questions[0])
