"""How a rollout serves its actor's LoRA: beside the weights, as the trainer applies it.

Merged into 16 bits or fewer, a small update would be rounded away.
"""

import math
from collections.abc import Mapping
from typing import Any

from flax import nnx

from maxtext_vllm.errors import ConfigError
from maxtext_vllm.lora.merging import require_exact_merge
from maxtext_vllm.lora.slots import LoraLimits, can_adapt
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.model.transformer import Transformer
from maxtext_vllm.runtime.weights.weight_preparer import WeightPreparer, serving_specs
from maxtext_vllm.weights.lora import qwix_lora
from maxtext_vllm.weights.trainer.actor_lora import adapted_ranks, adapters_of


def served_lora(actor: nnx.Module, model: ModelConfig) -> LoraLimits | None:
    """Returns room for as much of the actor's LoRA as a slot can hold. A sync merges the rest."""
    if not (adapted := adapted_ranks(actor, model)):
        return None
    specs = serving_specs(Transformer(model))
    ranks = {p: rank for p, rank in adapted.items() if p in specs and can_adapt(p, specs[p])}
    return LoraLimits(1, ranks, serves_base=False) if ranks else None


def with_room_for(lora: LoraLimits | None, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns vLLM's arguments, set so that the engine's LoRA slots are the actor's.

    `enable_lora` would size them for adapters that requests name, which a rollout's never do.
    """
    return {**arguments, "enable_lora": False} if lora else dict(arguments)


def check_merged_lora(actor: nnx.Module, lora: LoraLimits | None, preparer: WeightPreparer) -> None:
    """Raises if the sampler would round the part of the actor's LoRA that has no slot."""
    merged = adapted_ranks(actor, preparer.config).keys() - (lora.ranks if lora else ())
    remedy = "Leave that module out of LoRA's module_path (in train-rl, lora.lora_module_path)"
    require_exact_merge(merged, preparer, remedy)


def check_lora_config(actor: nnx.Module, given: Mapping[str, Any] | None) -> None:
    """Raises unless `rollout_vllm_lora_config`, if given, agrees with the actor's LoRA.

    The setting asks for the actor's LoRA to be served, which it always is.
    """
    if not given:
        return
    adapters = adapters_of(actor)
    if not adapters:
        raise ConfigError(
            "rollout_vllm_lora_config is set, but the actor has no LoRA, and the rollout serves "
            "only the actor. Apply LoRA to that with qwix.apply_lora_to_model, or drop the setting."
        )
    for path, scale in qwix_lora.scales(actor, adapters).items():
        rank = adapters[path + qwix_lora.SUFFIXES[0]].shape[-1]
        for name, value in {"rank": rank, "alpha": scale * rank}.items():
            if not math.isclose(given.get(name, value), value):
                raise ConfigError(
                    f"rollout_vllm_lora_config has {name} {given[name]}, but the actor's {path} "
                    f"has {value:g}. Drop the setting: the actor's LoRA is served without it."
                )
