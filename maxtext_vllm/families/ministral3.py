"""Ministral 3 and Devstral 2: Mistral with YaRN, and queries that grow with their position."""

from maxtext_vllm.families import common, mistral
from maxtext_vllm.families.common import layout_only, tensors
from maxtext_vllm.families.common.family import Family
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.rope import ORIGINAL_LENGTH, read_rope, rope_fields
from maxtext_vllm.model.architecture import ModelConfig, QueryTemperature

_TYPE = "ministral3"
_BETA = "llama_4_scaling_beta"


def _read(fields: Fields) -> ModelConfig:
    window = fields.optional_count("sliding_window")
    if window and not all(common.sliding_layers(fields, lambda index: True)):
        fields.refuse("layer_types", "in transformers every layer has the sliding_window")
    rope = rope_fields(fields)
    beta = rope.optional_number(_BETA)
    attention = common.attention(
        fields,
        rope=read_rope(rope.without(_BETA, "max_position_embeddings")),
        window=window,
        temperature=QueryTemperature(beta, rope.count(ORIGINAL_LENGTH), offset=0) if beta else None,
    )
    layer = common.layer(fields, attention, common.mlp(fields), names=layout_only.names(_TYPE))
    return common.model(fields, [layer] * common.depth(fields))


FAMILY = Family(
    model_type=_TYPE,
    architecture="Ministral3ForCausalLM",
    defaults={
        **common.default_sizes(vocab=131_072, hidden=4096, mlp=14_336, layers=34, heads=32),
        "head_dim": 128,
        "max_position_embeddings": 262_144,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            ORIGINAL_LENGTH: 16_384,
            _BETA: 0.1,
        },
    },
    read=_read,
    tensors=tensors.DECODER_LAYER,
    wrappers=(mistral.in_mistral3(_TYPE),),
    unread_tensors=mistral.FAMILY.unread_tensors,
    maxtext=layout_only.model(_TYPE),
)
