"""Qwen 3 with experts, in every layer or in some."""

from maxtext_vllm.architecture import LayerNames, ModelConfig
from maxtext_vllm.families import common, qwen
from maxtext_vllm.families.fields import Fields


def _read(fields: Fields) -> ModelConfig:
    attention = common.attention(
        fields, window=qwen.window(fields), qk_norm=True, **common.biases(fields)
    )
    moe = common.moe(
        fields,
        common.mlp(fields, "moe_intermediate_size"),
        "num_experts",
        "num_local_experts",
        normalize=fields.flag("norm_topk_prob"),
    )
    step, dense = fields.count("decoder_sparse_step", 1), fields.get("mlp_only_layers", [])
    if not isinstance(dense, list):
        fields.refuse("mlp_only_layers", "it must be a list of layer numbers")
    layers = [
        common.layer(fields, attention, common.mlp(fields))
        if index in dense or (index + 1) % step
        else common.layer(fields, attention, moe, names=LayerNames(mlp="moe_block"))
        for index in range(common.depth(fields))
    ]
    return common.model(fields, layers)


QWEN3_MOE = common.Family(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    {**qwen.DEFAULTS, "num_key_value_heads": 4, "num_experts_per_tok": 8},
    _read,
)
