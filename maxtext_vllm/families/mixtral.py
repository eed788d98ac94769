"""Mixtral: Mistral with experts."""

from maxtext_vllm.architecture import LayerNames, ModelConfig
from maxtext_vllm.families import common
from maxtext_vllm.families.fields import Fields


def _read(fields: Fields) -> ModelConfig:
    attention = common.attention(fields, window=fields.optional_count("sliding_window"))
    moe = common.moe(fields, common.mlp(fields), "num_local_experts", "num_experts")
    layer = common.layer(fields, attention, moe, names=LayerNames(mlp="MoeBlock_0"))
    return common.model(fields, [layer] * common.depth(fields))


_DEFAULTS = {
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "num_experts_per_tok": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}
MIXTRAL = common.Family("mixtral", "MixtralForCausalLM", _DEFAULTS, _read)
