"""Registers the model families, and reads config.json as a `ModelConfig`. It imports no JAX."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families import (
    deepseek_v2,
    deepseek_v3,
    deepseek_v4,
    deepseek_v32,
    envy,
    gemma2,
    gemma3,
    gemma4,
    glm4_moe,
    glm5_next,
    gpt_oss,
    granite,
    hy_v4,
    kimi_linear,
    llama,
    llama4,
    minimax_m2,
    ministral3,
    mistral,
    mixtral,
    olmo3,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_custom,
    qwen3_moe,
    qwen3_next,
    qwen4_exp,
    smollm3,
)
from maxtext_vllm.families.common.family import Family
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.quantization import read_scheme
from maxtext_vllm.families.common.rope import is_dynamic
from maxtext_vllm.format_version import check_version
from maxtext_vllm.model.architecture import ModelConfig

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
        deepseek_v2.FAMILY,
        olmo3.FAMILY,
        llama4.FAMILY,
        gemma4.FAMILY,
        qwen3_5.FAMILY,
        qwen3_5.MOE_FAMILY,
        qwen3_next.FAMILY,
        smollm3.FAMILY,
        granite.FAMILY,
        granite.MOE_FAMILY,
        phi3.FAMILY,
        ministral3.FAMILY,
        glm4_moe.FAMILY,
        minimax_m2.FAMILY,
        envy.FAMILY,
        qwen3_custom.FAMILY,
        deepseek_v32.FAMILY,
        deepseek_v32.GLM_FAMILY,
        hy_v4.FAMILY,
        deepseek_v4.FAMILY,
        kimi_linear.FAMILY,
        glm5_next.FAMILY,
        qwen4_exp.FAMILY,
    )
}

# Fields that change the maths of any family, each with the only value that is implemented.
_FIXED = {
    "attention_chunk_size": None,
    "is_causal": True,
    "partial_rotary_factor": 1.0,
    "per_layer_config": None,
    "rope_interleaved": False,
    "use_bidirectional_attention": False,
}


def family_of(config: ModelConfig) -> Family:
    return FAMILIES[config.family]


def family_of_config_json(values: Mapping[str, Any]) -> Family:
    fields = Fields(text_config(values))
    if not isinstance(model_type := fields.get("model_type"), str) or model_type not in FAMILIES:
        fields.refuse(
            "model_type",
            f"maxtext-vllm implements only these families: {', '.join(FAMILIES)}. To serve this "
            "model, install the package vllm in an environment that has no maxtext-vllm",
        )
    return FAMILIES[model_type]


def hub_name(model_name: str | None) -> str | None:
    names = (family.maxtext.hub_names.get(model_name or "") for family in FAMILIES.values())
    return next(filter(None, names), None)


def check_dtype(config: ModelConfig, dtype: str | None) -> None:
    if dtype == "float16" and family_of(config).overflows_float16:
        raise ConfigError(
            f"A {config.family} model's activations overflow in float16, and its logits would not "
            "be finite. Use bfloat16 or float32."
        )


def family_of_model_name(model_name: str) -> Family:
    examples: list[str] = []
    for family in FAMILIES.values():
        if re.fullmatch(family.maxtext.name_pattern, model_name):
            return family
        if family.maxtext.implemented:
            examples += [*family.maxtext.example_names, family.maxtext.default_name]
    raise ConfigError(
        f"model_name {model_name!r} is of no supported family. Use MaxText's name for the model, "
        f"such as: {', '.join(examples)}."
    )


def text_config(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the decoder's own fields, which a multimodal model nests under `text_config`."""
    wrappers = {
        family.model_type: wrapper
        for family in FAMILIES.values()
        for wrapper in family.wrappers
        if wrapper.model_type == values.get("model_type")
    }
    if wrappers:  # Where one may hold several families, the first is its default.
        named = Fields(values).mapping("text_config").get("model_type")
        decoder = next((name for name in wrappers if name == named), next(iter(wrappers)))
        return {**wrappers[decoder].text_config(values), "model_type": decoder}
    for family in FAMILIES.values():
        if values.get("model_type") in family.aliases:
            return {**values, "model_type": family.model_type}
    return values


def read_config(values: Mapping[str, Any]) -> ModelConfig:
    """Returns the model that transformers would build from this config.json."""
    check_version(values, "config.json", ConfigError)
    family = family_of_config_json(values)
    read_scheme(values)
    fields = Fields(text_config(values), family.defaults)
    for name, value in _FIXED.items():
        if name not in family.own_fields:
            fields.only(name, value)
    config = _with_length_limit(family.read(fields), fields)
    return dataclasses.replace(config, config_json=json.dumps(dict(values), default=str))


def _with_length_limit(config: ModelConfig, fields: Fields) -> ModelConfig:
    """Limits a model with dual chunk attention or dynamic RoPE scaling to its unextended length.

    Neither changes anything up to that length, so the model is served up to there.
    """
    if chunks := fields.mapping("dual_chunk_attention_config"):
        sizes = Fields(chunks, prefix="dual_chunk_attention_config.")
        local = sizes.count("local_size", 0, least=0)
        length = min(sizes.count("chunk_size", least=local + 1) - local, config.max_positions)
        return dataclasses.replace(
            config, max_positions=length, longer_needs="dual chunk attention"
        )
    if is_dynamic(fields):
        return dataclasses.replace(config, longer_needs="dynamic RoPE scaling")
    return config
