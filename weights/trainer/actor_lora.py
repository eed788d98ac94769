"""Which of the served model's kernels an actor's LoRA adapts, whoever's model the actor is."""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from maxtext_vllm.lora.slots import LoraLimits
from maxtext_vllm.lora.unmerged import check_rest, room_for
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.model.transformer import Transformer
from maxtext_vllm.runtime.weights.weight_preparer import WeightPreparer, serving_specs
from maxtext_vllm.weights.lora import qwix_lora
from maxtext_vllm.weights.maxtext import fusion
from maxtext_vllm.weights.maxtext.stacking import tree_path
from maxtext_vllm.weights.trainer import tunix_models


def adapters_of(actor: nnx.Module) -> dict[str, Any]:
    state = nnx.to_flat_state(nnx.state(actor, nnx.LoRAParam))
    return {str(tree_path([*map(str, keys)])): leaf.get_value() for keys, leaf in state}


def adapted_ranks(actor: nnx.Module, config: ModelConfig) -> dict[str, int]:
    """Returns the rank of each adapted kernel, by its path in the served model."""
    adapters = adapters_of(actor)
    links = tunix_models.links(config) if tunix_models.class_name(actor) else {}
    return {
        path: adapters[name + qwix_lora.SUFFIXES[0]].shape[-1]
        for name in qwix_lora.updates(actor, adapters)
        for path in served_paths(name, links)
    }


def served_lora(actor: nnx.Module, model: ModelConfig) -> LoraLimits | None:
    """Returns room for as much of the actor's LoRA as a slot can hold. A sync merges the rest."""
    adapted = adapted_ranks(actor, model)
    return room_for(adapted, serving_specs(Transformer(model))) if adapted else None


def check_merged_lora(actor: nnx.Module, lora: LoraLimits | None, preparer: WeightPreparer) -> None:
    """Raises if the sampler would round the part of the actor's LoRA that has no slot."""
    check_rest(adapted_ranks(actor, preparer.config), lora, preparer)


def served_paths(name: str, links: Mapping[str, tunix_models.Link]) -> tuple[str, ...]:
    """Returns the paths of the served kernels that one of the actor's kernels holds."""
    return links[name].paths if name in links else fusion.parts(name)
