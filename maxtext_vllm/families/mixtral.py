"""Mixtral: Mistral with experts."""

from maxtext_vllm.families import common
from maxtext_vllm.families.common import tensors
from maxtext_vllm.families.common.family import ANY_NAME, Family, MaxTextModel, folded_query_scale
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.model.architecture import LayerNames, ModelConfig


def _read(fields: Fields) -> ModelConfig:
    attention = common.attention(fields, window=fields.optional_count("sliding_window"))
    moe = common.moe(fields, common.mlp(fields), "num_local_experts", "num_experts")
    layer = common.layer(fields, attention, moe, names=LayerNames(mlp="MoeBlock_0"))
    return common.model(fields, [layer] * common.depth(fields))


FAMILY = Family(
    model_type="mixtral",
    architecture="MixtralForCausalLM",
    defaults={
        **common.default_sizes(vocab=32_000, hidden=4096, mlp=14_336, layers=32, heads=32),
        "num_experts": 8,
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "num_experts_per_tok": 2,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    },
    read=_read,
    tensors={
        **tensors.DECODER_LAYER,
        **tensors.experts("{mlp}", "block_sparse_moe", ("w1", "w3", "w2")),
    },
    renamed_tensors={".mlp.": ".block_sparse_moe."},
    maxtext=MaxTextModel(
        decoder_block="mixtral",
        name_pattern=r"mixtral-.+",
        default_name="mixtral-8x7b",
        hub_names={
            "mixtral-8x7b": "mistralai/Mixtral-8x7B-Instruct-v0.1",
            "mixtral-8x22b": "mistralai/Mixtral-8x22B-Instruct-v0.1",
        },
        query_scale=folded_query_scale,
        marker="MoeBlock_0",
        presets={ANY_NAME: {"rope_max_timescale": 1e6, "num_experts_per_tok": 2}},
    ),
)
