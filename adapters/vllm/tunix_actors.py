"""Has Tunix's stock rollout hand over the state of one of Tunix's own models, unmapped.

vLLM's plugin imports this early, so it imports little until Tunix asks for a mapping.
"""

from collections.abc import Callable
from typing import Any

from maxtext_vllm.adapters.vllm.environment import TPU_WORKER, uses_tpu_inference
from maxtext_vllm.compat import tunix_mappings, vllm_hooks
from maxtext_vllm.errors import ConfigError


def install() -> None:
    tunix_mappings.choose_mappings_with(_mapping)


def _mapping(actor: Any, tunix_mapping: Callable[[], Any]) -> dict[str, Any] | None:
    from maxtext_vllm.weights import tunix_models
    from maxtext_vllm.weights.parcel import PARCEL, Parcel

    if tunix_models.class_name(actor) is None:
        return None
    if uses_tpu_inference():
        return _only_for_tpu_inferences_models(tunix_mapping())
    tunix_models.described(actor)  # A refusal comes before the engine starts.
    return {
        "to_hf_mappings": {PARCEL: (PARCEL, None)},
        "preprocess_src_state": lambda state, tp_size=1: {PARCEL: Parcel(state, actor)},
    }


def _only_for_tpu_inferences_models(mapping: Any) -> dict[str, Any]:
    """Whose model the engine runs is known only later. In ours, no name would match."""

    def checked(state: Any, **options: Any) -> Any:
        if vllm_hooks.is_active():
            raise ConfigError(
                "In tpu-inference's worker, maxtext-vllm's model cannot take the weights of "
                f"Tunix's own. Set {TPU_WORKER}=maxtext, or use MaxTextRollout."
            )
        preprocess = mapping.preprocess_src_state
        return preprocess(state, **options) if preprocess else state

    return vars(mapping) | {"preprocess_src_state": checked}
