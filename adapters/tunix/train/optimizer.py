"""MaxText's optimizer: AdamW, with a linear warm-up and then a cosine."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from maxtext_vllm.adapters.tunix.train.settings.common import Settings
from maxtext_vllm.model.architecture import gets_no_gradient


def schedule(settings: Settings, updates: int, final_fraction: float = 0.0) -> optax.Schedule:
    updates = settings.learning_rate_schedule_steps or updates
    warmup = int(settings.warmup_steps_fraction * updates)
    peak = settings.learning_rate
    return optax.warmup_cosine_decay_schedule(0.0, peak, warmup, updates, peak * final_fraction)


def adamw(settings: Settings, rates: optax.Schedule) -> optax.GradientTransformation:
    """The learning rate is an injected hyperparameter, so that Tunix logs it."""

    def at(learning_rate: jax.Array) -> optax.GradientTransformation:
        threshold = settings.gradient_clipping_threshold
        chain = optax.chain(
            optax.clip_by_global_norm(threshold) if threshold else optax.identity(),
            optax.adamw(
                learning_rate,
                b1=settings.adam_b1,
                b2=settings.adam_b2,
                eps=settings.adam_eps,
                eps_root=settings.adam_eps_root,
                mu_dtype=settings.mu_dtype,
                weight_decay=settings.adam_weight_decay,
            ),
        )
        return _sparing_indexers(chain)

    return optax.inject_hyperparams(at)(learning_rate=rates)


def _sparing_indexers(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Shows the optimizer zeros for weights that get no gradient, so that it does not decay them.

    A mask would do that too, but it changes the state that run folders hold.
    """

    def shown(path: tuple[Any, ...], weight: jax.Array) -> jax.Array:
        frozen = gets_no_gradient(getattr(entry, "key", None) for entry in path)
        return jnp.zeros_like(weight) if frozen else weight

    def update(gradients: Any, state: Any, params: Any) -> Any:
        return inner.update(gradients, state, jax.tree.map_with_path(shown, params))

    return optax.GradientTransformation(inner.init, update)
