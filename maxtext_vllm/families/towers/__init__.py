"""Registers the vision towers, and reads config.json as a `TowerConfig`. It imports no JAX."""

from collections.abc import Mapping
from typing import Any

from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.towers import gemma4, llama4, qwen3_vl, siglip
from maxtext_vllm.families.towers.common import TowerFamily
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.model.vision.architecture import TowerConfig

TOWERS: dict[str, TowerFamily] = {
    family.model_type: family
    for family in (
        siglip.IDEFICS3,
        qwen3_vl.QWEN3_VL,
        qwen3_vl.QWEN3_VL_MOE,
        qwen3_vl.QWEN3_5,
        qwen3_vl.QWEN3_5_MOE,
        siglip.GEMMA3,
        gemma4.GEMMA4,
        llama4.LLAMA4,
    )
}


def tower_family(values: Mapping[str, Any]) -> TowerFamily | None:
    """Returns the family of the tower that a config.json describes, if it is one of ours."""
    described = isinstance(values.get("vision_config"), Mapping)
    return TOWERS.get(str(values.get("model_type"))) if described else None


def read_tower(values: Mapping[str, Any], text: ModelConfig) -> TowerConfig:
    """Returns the tower that transformers would build for the decoder `text`."""
    family = TOWERS[values["model_type"]]
    vision = Fields(values["vision_config"], family.defaults, "vision_config.")
    return family.read(Fields(values), vision, text)
