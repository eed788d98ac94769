"""DeepSeek V3 and Kimi K2: latent attention; dense layers, then routed and shared experts."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Collection
from typing import Any

from maxtext_vllm.families import common
from maxtext_vllm.families.common import tensors
from maxtext_vllm.families.common.family import ANY_NAME, Family, MaxTextModel, TrainingRun
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.rope import read_rope, rope_fields, yarn_amplitude
from maxtext_vllm.families.common.shapes import LayerShapes, Sizes, mlp_sizes
from maxtext_vllm.families.common.wrappers import Wrapper
from maxtext_vllm.model.architecture import (
    AttentionConfig,
    Latent,
    LayerNames,
    ModelConfig,
    MoeConfig,
    Norm,
)

_MOE_BLOCK = "DeepSeekMoeBlock_0"
_GROUPED_PRESETS = "deepseek3-671b-(batchsplit|lineage)"


def latent_attention(fields: Fields) -> AttentionConfig:
    fields.only("attention_bias", False)
    latent = Latent(
        q_rank=fields.optional_count("q_lora_rank"),
        kv_rank=fields.count("kv_lora_rank"),
        rope_dim=fields.count("qk_rope_head_dim", least=0),
        value_dim=fields.count("v_head_dim"),
        norm=Norm(1e-6),  # transformers does not pass rms_norm_eps to these two norms.
    )
    if latent.rope_dim % 2:
        fields.refuse("qk_rope_head_dim", "RoPE needs an even number of columns")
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


def sigmoid_experts(fields: Fields) -> MoeConfig:
    fields.only("scoring_func", "sigmoid")
    fields.only("topk_method", "noaux_tc")
    return experts(
        fields,
        scoring="sigmoid",
        normalize=fields.flag("norm_topk_prob", True),
        scale=fields.number("routed_scaling_factor", 2.5),
        groups=fields.count("n_group", 8),
        topk_group=fields.count("topk_group", 4),
    )


def experts(fields: Fields, **routing: Any) -> MoeConfig:
    fields.only("moe_layer_freq", 1)
    expert = common.mlp(fields, "moe_intermediate_size")
    shared = dataclasses.replace(expert, width=expert.width * fields.count("n_shared_experts", 1))
    spellings = "n_routed_experts", "num_local_experts"
    moe = common.moe(fields, expert, *spellings, shared=shared, **routing)
    size, left_over = divmod(moe.experts, moe.groups)
    if left_over or size < 2:
        fields.refuse("n_group", f"it must split {moe.experts} experts evenly, two or more a group")
    if moe.topk_group > moe.groups or moe.topk_group * size < moe.top_k:
        fields.refuse("topk_group", f"it must be at most n_group, and hold {moe.top_k} experts")
    return moe


def read(fields: Fields, moe: Callable[[Fields], MoeConfig] = sigmoid_experts) -> ModelConfig:
    return dense_then_experts(fields, latent_attention(fields), moe(fields), LayerNames())


def dense_then_experts(
    fields: Fields, attention: AttentionConfig, moe: MoeConfig, names: LayerNames
) -> ModelConfig:
    num_dense = fields.count("first_k_dense_replace", 3, least=0)
    routed = [index >= num_dense for index in range(common.depth(fields))]
    return in_two_stacks(fields, [attention] * len(routed), routed, moe, names)


def in_two_stacks(
    fields: Fields,
    attentions: list[AttentionConfig],
    routed: list[bool],
    moe: MoeConfig,
    names: LayerNames,
) -> ModelConfig:
    """Returns a model whose dense layers and `routed` ones are numbered apart."""
    mlps = common.mlp(fields), moe
    own_names = names, dataclasses.replace(names, mlp=_MOE_BLOCK)
    layers = [
        common.layer(fields, attention, mlps[kind], names=own_names[kind])
        for attention, kind in zip(attentions, routed, strict=True)
    ]
    counters = itertools.count(), itertools.count()
    blocks = [f"{'moe' if kind else 'dense'}_layers_{next(counters[kind])}" for kind in routed]
    return common.model(fields, layers, blocks)


def _unread_tensors(config: ModelConfig, names: Collection[str]) -> list[str]:
    """Returns patterns for the vision tower, and for the MTP module, stored as one more layer."""
    index = len(config.layers)
    predicts = f"model.layers.{index}.eh_proj.weight" in names
    unread = [r"(model\.)?(vision_tower|mm_projector)\..*", *idle_indexers(config)]
    return [*unread, rf"model\.layers\.{index}\..*"] if predicts else unread


def idle_indexers(config: ModelConfig) -> list[str]:
    """Returns patterns for the indexers that some files have for layers that borrow a choice."""
    return [
        rf"model\.layers\.{index}\.self_attn\.indexer\..*"
        for index, layer in enumerate(config.layers)
        if (own := layer.softmax_attention) and own.indexer and own.indexer.borrowed
    ]


def _mtp_tensors(config: ModelConfig) -> tensors.Renames:
    """Returns the MTP layer's renames, without its embedding and head, which copy the model's."""
    layer = rf"model\.layers\.{len(config.layers)}\."
    return {
        rf"{layer}(embed_tokens|shared_head\.head)\.": None,
        rf"{layer}shared_head\.": "model.",
        layer: "model.layers.0.",
    }


def _sizes(shapes: LayerShapes) -> Sizes:
    num_dense = sum(count for name, count in shapes.layer_counts.items() if "dense" in name)
    heads, value_dim, _ = shapes.find("out/kernel")
    mlp = mlp_sizes(shapes, experts="n_routed_experts", expert_width="moe_intermediate_size")
    kv_rank, _, key_and_value_dim = shapes.find("wkv_b/kernel")
    return {
        "first_k_dense_replace": num_dense,
        "num_attention_heads": heads,
        **mlp,
        "num_key_value_heads": heads,
        "q_lora_rank": shapes.find("q_norm/scale", (0,))[0] or None,
        "kv_lora_rank": kv_rank,
        "qk_nope_head_dim": key_and_value_dim - value_dim,
        "qk_rope_head_dim": shapes.find("wkv_a/kernel")[1] - kv_rank,
        "v_head_dim": value_dim,
        "n_shared_experts": shapes.find("shared_experts/wi_0/kernel")[1] // shapes.find("wi_0")[2],
    }


def _config_fields(run: TrainingRun) -> dict[str, Any]:
    rope = dict(run.rope_parameters)
    if rope["rope_type"] == "yarn":
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), run.settings.get("mscale", 1.0))
    return {"rope_parameters": rope, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0}


def rope_settings(config: ModelConfig) -> dict[str, Any]:
    """Returns YaRN that scales nothing, for plain RoPE: no other of MaxText's interleaves."""
    if config.attentions[0].rope.scaling:
        return {}
    return {"rope_type": "yarn", "rope_factor": 1.0}


def _unrecorded(config: ModelConfig, model_name: str) -> dict[str, str]:
    moe = config.moe
    if moe is None or moe.topk_group == moe.groups or re.match(_GROUPED_PRESETS, model_name):
        return {}
    return {
        "n_routing_groups": "config.json routes experts in groups, which MaxText does only if the "
        f"run set n_routing_groups. If it did, set n_routing_groups={moe.groups}. If not, set "
        "n_group and topk_group to 1, in config.json or with vllm_hf_overrides."
    }


_TENSORS: tensors.Table = {
    **tensors.DECODER_LAYER,
    **tensors.linear("{attention}/wq_a", "self_attn.q_a_proj"),
    **tensors.norm("{attention}/q_norm", "self_attn.q_a_layernorm"),
    **tensors.linear("{attention}/wq_b", "self_attn.q_b_proj"),
    **tensors.linear("{attention}/wkv_a", "self_attn.kv_a_proj_with_mqa"),
    **tensors.norm("{attention}/kv_norm", "self_attn.kv_a_layernorm"),
    **tensors.linear("{attention}/wkv_b", "self_attn.kv_b_proj"),
    **tensors.experts("{mlp}/MoeBlock_0", "mlp"),
    **tensors.mlp("{mlp}/shared_experts", "mlp.shared_experts"),
    "{mlp}/MoeBlock_0/gate/bias": ("mlp.gate.e_score_correction_bias", tensors.Form.FLAT),
}

FAMILY = Family(
    model_type="deepseek_v3",
    architecture="DeepseekV3ForCausalLM",
    defaults={
        **common.default_sizes(vocab=129_280, hidden=7168, mlp=18_432, layers=61, heads=128),
        "kv_lora_rank": 512,
        "moe_intermediate_size": 2048,
        "num_local_experts": 256,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "max_position_embeddings": 4096,
        "num_experts_per_tok": 8,
        "q_lora_rank": 1536,
    },
    read=read,
    tensors=_TENSORS,
    unread_tensors=_unread_tensors,
    mtp_tensors=_mtp_tensors,
    aliases=("kimi_k2",),
    wrappers=(Wrapper("kimi_k25"),),
    maxtext=MaxTextModel(
        decoder_block="deepseek",
        name_pattern=r"(deepseek3|kimi-k2)-.+",
        default_name="deepseek3-671b",
        example_names=("kimi-k2-1t",),
        hub_names={
            "deepseek3-671b": "deepseek-ai/DeepSeek-V3",
        },
        unrecorded=_unrecorded,
        router_bias=(f"{_MOE_BLOCK}/MoeBlock_0/gate/bias",),
        pipelines_last_layers=True,
        marker="wkv_a",
        sizes=_sizes,
        presets={
            ANY_NAME: {
                "normalization_layer_epsilon": 1e-6,
                "num_experts_per_tok": 8,
                "rope_type": "yarn",
                "rope_factor": 40,
                "routed_scaling_factor": 2.5,
            },
            _GROUPED_PRESETS: {"n_routing_groups": 8, "topk_routing_group": 4},
            "kimi-k2": {
                "rope_max_timescale": 5e4,
                "rope_factor": 32,
                "beta_fast": 1,
                "routed_scaling_factor": 2.827,
            },
        },
        yarn_fields={},
        config_fields=_config_fields,
    ),
)
