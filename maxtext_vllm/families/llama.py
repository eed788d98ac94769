"""Llama 2 and 3.x, and Mistral, which adds a sliding window."""

import dataclasses

from maxtext_vllm.architecture import ModelConfig
from maxtext_vllm.families import common
from maxtext_vllm.families.fields import Fields


def _llama(fields: Fields) -> ModelConfig:
    fields.only("sliding_window", None)
    attention = common.attention(fields, **common.biases(fields))
    mlp = dataclasses.replace(common.mlp(fields), bias=fields.flag("mlp_bias"))
    return common.model(fields, [common.layer(fields, attention, mlp)] * common.depth(fields))


def _mistral(fields: Fields) -> ModelConfig:
    window = fields.optional_count("sliding_window")
    layers = [
        common.layer(
            fields, common.attention(fields, window=window if slides else None), common.mlp(fields)
        )
        for slides in common.sliding_layers(fields, lambda _: True)
    ]
    return common.model(fields, layers)


LLAMA = common.Family("llama", "LlamaForCausalLM", {"max_position_embeddings": 2048}, _llama)
MISTRAL = common.Family(
    "mistral",
    "MistralForCausalLM",
    {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096},
    _mistral,
)
