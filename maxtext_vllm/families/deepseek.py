"""DeepSeek V3: latent attention; dense layers, then routed experts beside shared ones."""

import dataclasses

from maxtext_vllm.architecture import (
    AttentionConfig,
    Latent,
    LayerNames,
    ModelConfig,
    MoeConfig,
    Norm,
)
from maxtext_vllm.families import common
from maxtext_vllm.families.fields import Fields
from maxtext_vllm.families.rope import read_rope, rope_fields, yarn_amplitude


def _attention(fields: Fields) -> AttentionConfig:
    fields.only("attention_bias", False)
    latent = Latent(
        q_rank=fields.optional_count("q_lora_rank"),
        kv_rank=fields.count("kv_lora_rank"),
        rope_dim=fields.count("qk_rope_head_dim"),
        value_dim=fields.count("v_head_dim"),
        norm=Norm(1e-6),  # transformers does not pass rms_norm_eps to these two norms.
    )
    heads = fields.count("num_attention_heads")
    head_dim = fields.count("qk_nope_head_dim") + latent.rope_dim
    settings = rope_fields(fields)
    rope = dataclasses.replace(
        read_rope(settings), interleaved=fields.flag("rope_interleave", True)
    )
    scale = head_dim**-0.5
    if mscale := settings.optional_number("mscale_all_dim"):
        scale *= yarn_amplitude(settings.number("factor"), mscale) ** 2
    return AttentionConfig(heads, heads, head_dim, rope, scale, latent=latent)


def _moe(fields: Fields) -> MoeConfig:
    for name, value in (
        ("scoring_func", "sigmoid"),
        ("topk_method", "noaux_tc"),
        ("moe_layer_freq", 1),
    ):
        fields.only(name, value)
    expert = common.mlp(fields, "moe_intermediate_size")
    moe = common.moe(
        fields,
        expert,
        "n_routed_experts",
        "num_local_experts",
        scoring="sigmoid",
        normalize=fields.flag("norm_topk_prob", True),
        scale=fields.number("routed_scaling_factor", 2.5),
        groups=fields.count("n_group", 8),
        chosen_groups=fields.count("topk_group", 4),
        shared=dataclasses.replace(
            expert, width=expert.width * fields.count("n_shared_experts", 1)
        ),
    )
    size, left_over = divmod(moe.experts, moe.groups)
    if left_over or size < 2:
        fields.refuse("n_group", f"it must split {moe.experts} experts evenly, two or more a group")
    if moe.chosen_groups > moe.groups or moe.chosen_groups * size < moe.chosen:
        fields.refuse("topk_group", f"it must be at most n_group, and hold {moe.chosen} experts")
    return moe


def _read(fields: Fields) -> ModelConfig:
    dense = min(fields.count("first_k_dense_replace", 3, least=0), common.depth(fields))
    routed, attention = common.depth(fields) - dense, _attention(fields)
    names = LayerNames(mlp="DeepSeekMoeBlock_0")
    layers = [common.layer(fields, attention, common.mlp(fields))] * dense
    layers += [common.layer(fields, attention, _moe(fields), names=names)] * routed
    blocks = [f"dense_layers_{i}" for i in range(dense)] + [
        f"moe_layers_{i}" for i in range(routed)
    ]
    return common.model(fields, layers, blocks)


DEEPSEEK_V3 = common.Family(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    {"max_position_embeddings": 4096, "num_experts_per_tok": 8, "q_lora_rank": 1536},
    _read,
)
