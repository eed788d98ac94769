"""config.json to `ModelConfig`, by `model_type`. Nothing here imports JAX."""

from collections.abc import Mapping
from typing import Any

from maxtext_vllm.architecture import ModelConfig
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families import deepseek, gemma, gpt_oss, llama, mixtral, qwen, qwen3_moe
from maxtext_vllm.families.fields import Fields
from maxtext_vllm.format_version import check_version

FAMILIES = {
    family.model_type: family
    for family in (
        llama.LLAMA,
        llama.MISTRAL,
        qwen.QWEN2,
        qwen.QWEN3,
        qwen3_moe.QWEN3_MOE,
        mixtral.MIXTRAL,
        gemma.GEMMA2,
        gemma.GEMMA3,
        gpt_oss.GPT_OSS,
        deepseek.DEEPSEEK_V3,
    )
}

# Multimodal models whose text decoder is served alone.
WRAPPERS = {"gemma3": ("Gemma3ForConditionalGeneration", "gemma3_text")}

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


def text_config(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """The decoder's own fields, which a multimodal model nests under `text_config`."""
    model_type = values.get("model_type")
    if not isinstance(model_type, str) or model_type not in WRAPPERS:
        return values
    return {**Fields(values).mapping("text_config"), "model_type": WRAPPERS[model_type][1]}


def read_config(values: Mapping[str, Any]) -> ModelConfig:
    """The model that transformers would build from this config.json."""
    check_version(values, "config.json", ConfigError)
    quantization = Fields(values).mapping("quantization_config")
    values = text_config(values)
    family = Fields(values).choice("model_type", FAMILIES)
    if quantization and (family, quantization.get("quant_method")) != (gpt_oss.GPT_OSS, "mxfp4"):
        Fields(quantization, prefix="quantization_config.").refuse(
            "quant_method", "only gpt-oss's MXFP4 is read. Use the model's unquantized checkpoint"
        )
    fields = Fields(values, family.defaults)
    for name, value in _FIXED.items():
        fields.only(name, value)
    return family.read(fields)
