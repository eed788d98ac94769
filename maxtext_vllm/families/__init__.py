"""The registry of model families, and config.json to `ModelConfig`. Nothing here imports JAX."""

import re
from collections.abc import Mapping
from typing import Any

from maxtext_vllm.architecture import ModelConfig
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families import (
    deepseek_v3,
    gemma2,
    gemma3,
    gpt_oss,
    llama,
    mistral,
    mixtral,
    qwen2,
    qwen3,
    qwen3_moe,
)
from maxtext_vllm.families.family import Family
from maxtext_vllm.families.fields import Fields
from maxtext_vllm.format_version import check_version

# Add a family at the end: of the markers that a checkpoint has, the last one names its family.
FAMILIES: dict[str, Family] = {
    family.model_type: family
    for family in (
        llama.FAMILY,
        mistral.FAMILY,
        qwen2.FAMILY,
        qwen3.FAMILY,
        qwen3_moe.FAMILY,
        mixtral.FAMILY,
        gemma2.FAMILY,
        gemma3.FAMILY,
        gpt_oss.FAMILY,
        deepseek_v3.FAMILY,
    )
}

# For a config.json that has to be accepted, but describes no weights.
PLACEHOLDER_MODEL_TYPE = llama.FAMILY.model_type

# Fields that change the maths of any family, each with the only value that is implemented.
_FIXED = {
    "attention_chunk_size": None,
    "dual_chunk_attention_config": None,
    "is_causal": True,
    "partial_rotary_factor": 1.0,
    "per_layer_config": None,
    "rope_interleaved": False,
    "use_bidirectional_attention": False,
}


def family_of(config: ModelConfig) -> Family:
    return FAMILIES[config.family]


def family_of_config_json(values: Mapping[str, Any]) -> Family:
    return Fields(text_config(values)).choice("model_type", FAMILIES)


def family_of_model_name(model_name: str) -> Family:
    examples: list[str] = []
    for family in FAMILIES.values():
        if re.fullmatch(family.maxtext.name_pattern, model_name):
            return family
        examples += [*family.maxtext.example_names, family.maxtext.default_name]
    raise ConfigError(
        f"model_name {model_name!r} is of no supported family. Use MaxText's name for the model, "
        f"such as: {', '.join(examples)}."
    )


def text_config(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """The decoder's own fields, which a multimodal model nests under `text_config`."""
    for family in FAMILIES.values():
        if family.multimodal_type and family.multimodal_type == values.get("model_type"):
            return {**Fields(values).mapping("text_config"), "model_type": family.model_type}
    return values


def read_config(values: Mapping[str, Any]) -> ModelConfig:
    """The model that transformers would build from this config.json."""
    check_version(values, "config.json", ConfigError)
    quantization = Fields(values).mapping("quantization_config")
    family = family_of_config_json(values)
    if quantization:
        _check_quantization(family, quantization)
    fields = Fields(text_config(values), family.defaults)
    for name, value in _FIXED.items():
        fields.only(name, value)
    return family.read(fields)


def _check_quantization(family: Family, quantization: Mapping[str, Any]) -> None:
    method = quantization.get("quant_method")
    if isinstance(method, str) and method in family.quantizations:
        return
    supported = [name for each in FAMILIES.values() for name in each.quantizations.values()]
    Fields(quantization, prefix="quantization_config.").refuse(
        "quant_method",
        f"only {' or '.join(supported)} is read. Use the model's unquantized checkpoint",
    )
