"""SmolLM3: Llama, with no RoPE in some layers."""

import dataclasses

from maxtext_vllm.families import common
from maxtext_vllm.families.common import layout_only, tensors
from maxtext_vllm.families.common.family import Family
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.model.architecture import ModelConfig, Rope

_TYPE = "smollm3"


def _read(fields: Fields) -> ModelConfig:
    turns = common.rope_layers(fields)
    windowed = fields.flag("use_sliding_window") and bool(fields.optional_count("sliding_window"))
    sliding = common.sliding_layers(fields, lambda index: windowed and not turns[index])
    if any(sliding) and not windowed:  # transformers' attention kernels then disagree.
        fields.refuse("layer_types", "sliding layers need use_sliding_window and sliding_window")
    mlp = dataclasses.replace(common.mlp(fields), bias=fields.flag("mlp_bias"))
    layers = []
    for has_rope, slides in zip(turns, sliding, strict=True):
        window = fields.count("sliding_window") if slides else None
        attention = common.attention(fields, window=window, **common.biases(fields))
        if not has_rope:
            attention = dataclasses.replace(attention, rope=Rope(attention.rope.theta, fraction=0))
        layers.append(common.layer(fields, attention, mlp, names=layout_only.names(_TYPE)))
    return common.model(fields, layers)


FAMILY = Family(
    model_type=_TYPE,
    architecture="SmolLM3ForCausalLM",
    defaults={
        **common.default_sizes(vocab=128_256, hidden=2048, mlp=11_008, layers=36, heads=16),
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    },
    read=_read,
    tensors=tensors.DECODER_LAYER,
    maxtext=layout_only.model(_TYPE),
)
