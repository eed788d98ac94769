"""Fits a rollout's settings to its actor's LoRA, which it serves unmerged."""

import math
from collections.abc import Mapping
from typing import Any

from flax import nnx

from maxtext_vllm.errors import ConfigError
from maxtext_vllm.lora.slots import LoraLimits
from maxtext_vllm.weights.lora import qwix_lora
from maxtext_vllm.weights.trainer.actor_lora import adapters_of


def with_room_for(lora: LoraLimits | None, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns vLLM's arguments, set so that the engine's LoRA slots are the actor's.

    `enable_lora` would size them for adapters that requests name, which a rollout's never do.
    """
    return {**arguments, "enable_lora": False} if lora else dict(arguments)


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
