"""MaxText's optimizer: AdamW, with a linear warm-up and then a cosine."""

import jax
import optax

from maxtext_vllm.adapters.tunix.train.settings.common import Settings


def schedule(settings: Settings, updates: int, final_fraction: float = 0.0) -> optax.Schedule:
    updates = settings.learning_rate_schedule_steps or updates
    warmup = int(settings.warmup_steps_fraction * updates)
    peak = settings.learning_rate
    return optax.warmup_cosine_decay_schedule(0.0, peak, warmup, updates, peak * final_fraction)


def adamw(settings: Settings, rates: optax.Schedule) -> optax.GradientTransformation:
    """The learning rate is an injected hyperparameter, so that Tunix logs it."""

    def at(learning_rate: jax.Array) -> optax.GradientTransformation:
        threshold = settings.gradient_clipping_threshold
        return optax.chain(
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

    return optax.inject_hyperparams(at)(learning_rate=rates)
