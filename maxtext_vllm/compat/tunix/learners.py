"""Installs the patches for Tunix's trainers and learners. Each one's file says when it can go."""

import functools

from flax import nnx

from maxtext_vllm.compat.on_import import when_imported
from maxtext_vllm.compat.tunix import batches as tunix_batches
from maxtext_vllm.compat.tunix import gemma_window, kl_gradient
from maxtext_vllm.compat.tunix import precision as tunix_precision
from maxtext_vllm.compat.tunix import rewards as tunix_rewards
from maxtext_vllm.compat.tunix import scoring as tunix_scoring


@functools.cache
def mend_learners(*actor_classes: type[nnx.Module]) -> None:
    """Patches Tunix once it is imported, which may be later or never. This does not import it.

    Call it before a learner is made, and before a trainer is made for one of these classes.
    """
    when_imported("tunix", lambda _: _patch(actor_classes))


def _patch(actor_classes: tuple[type[nnx.Module], ...]) -> None:
    gemma_window.place_window_by_column()
    tunix_rewards.keep_fractions()
    tunix_rewards.keep_ties()
    kl_gradient.pull_towards_reference()
    tunix_batches.keep_rows()
    tunix_scoring.score_as_sampled()
    for actor_class in actor_classes:
        tunix_precision.train_in_float32(actor_class)
