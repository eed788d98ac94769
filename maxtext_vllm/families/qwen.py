"""Qwen 2 and 2.5, with biases on queries, keys and values; Qwen 3, with norms there instead."""

from maxtext_vllm.architecture import ModelConfig
from maxtext_vllm.families import common
from maxtext_vllm.families.fields import Fields

DEFAULTS = {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096}


def window(fields: Fields) -> int | None:
    return fields.optional_count("sliding_window") if fields.flag("use_sliding_window") else None


def _read(fields: Fields, **features: bool) -> ModelConfig:
    first_sliding = fields.count("max_window_layers", 28, least=0)
    layers = [
        common.layer(
            fields,
            common.attention(fields, window=window(fields) if slides else None, **features),
            common.mlp(fields),
        )
        for slides in common.sliding_layers(fields, lambda index: index >= first_sliding)
    ]
    return common.model(fields, layers)


QWEN2 = common.Family(
    "qwen2", "Qwen2ForCausalLM", DEFAULTS, lambda fields: _read(fields, qkv_bias=True)
)
QWEN3 = common.Family(
    "qwen3",
    "Qwen3ForCausalLM",
    {**DEFAULTS, "head_dim": 128},
    lambda fields: _read(fields, qk_norm=True, **common.biases(fields)),
)
