"""Fits Tunix's stock rollout to our engine, for our actor and for Tunix's own models.

vLLM's plugin imports this early, so it imports little until Tunix makes a rollout.
"""

from collections.abc import Callable
from typing import Any

from maxtext_vllm.adapters.vllm.environment import TPU_WORKER, uses_tpu_inference
from maxtext_vllm.compat.tunix import mappings as tunix_mappings
from maxtext_vllm.compat.tunix import stock_class as tunix_stock_class
from maxtext_vllm.compat.vllm import hooks
from maxtext_vllm.errors import ConfigError, optional_import


def install() -> None:
    tunix_mappings.choose_mappings_with(_mapping)
    tunix_stock_class.choose_class_with(_rollout_class)


def _rollout_class(actor: Any) -> type | None:
    module = optional_import("adapters.tunix.stock_rollout")
    return module.StockRollout if module.is_for(actor) else None


def parcel_of(state: Any, actor: Any) -> dict[str, Any]:
    """Returns the state as our worker takes it, and raises if another model serves.

    Whose model the engine runs is known only at a sync.
    """
    from maxtext_vllm.weights.trainer.parcel import PARCEL, Parcel

    if not hooks.is_active():
        raise ConfigError(
            "tpu-inference's own model serves rollout_vllm_model_version, and cannot take this "
            "actor's weights. Name the actor's own model there, or use MaxTextRollout."
        )
    return {PARCEL: Parcel(state, actor)}


def _mapping(actor: Any, tunix_mapping: Callable[[], Any]) -> dict[str, Any] | None:
    from maxtext_vllm.weights.trainer import tunix_models
    from maxtext_vllm.weights.trainer.parcel import PARCEL

    if tunix_models.class_name(actor) is None:
        return None
    if uses_tpu_inference():
        return _only_for_tpu_inferences_models(tunix_mapping())
    tunix_models.described(actor)  # A refusal comes before the engine starts.
    return {
        "to_hf_mappings": {PARCEL: (PARCEL, None)},
        "preprocess_src_state": lambda state, tp_size=1: parcel_of(state, actor),
    }


def _only_for_tpu_inferences_models(mapping: Any) -> dict[str, Any]:
    """Returns Tunix's mapping, changed to raise at a sync if our model serves.

    Whose model the engine runs is known only then. In ours, no name would match.
    """

    def checked(state: Any, **options: Any) -> Any:
        if hooks.is_active():
            raise ConfigError(
                "In tpu-inference's worker, maxtext-vllm's model cannot take the weights of "
                f"Tunix's own. Unset {TPU_WORKER}, or use MaxTextRollout."
            )
        preprocess = mapping.preprocess_src_state
        return preprocess(state, **options) if preprocess else state

    return vars(mapping) | {"preprocess_src_state": checked}
