"""Kimi Linear: Kimi's delta attention among latent attention that has no RoPE."""

import dataclasses
from dataclasses import replace

from maxtext_vllm.families import common, deepseek_v3
from maxtext_vllm.families.common import layout_only, tensors
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.tensors import Form
from maxtext_vllm.model.architecture import AttentionConfig, DeltaNetConfig, ModelConfig, Rope

_TYPE = "kimi_linear"
_V3 = deepseek_v3.FAMILY
_NAMES = layout_only.names(_TYPE)
_SPELLINGS = {
    "model_max_length": "max_position_embeddings",
    "moe_renormalize": "norm_topk_prob",
    "moe_router_activation_func": "scoring_func",
    "num_expert_group": "n_group",
    "num_experts": "n_routed_experts",
    "num_experts_per_token": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
}


def delta_attention(fields: Fields) -> DeltaNetConfig:
    fields.only("hidden_act", "silu")
    own = fields.within("linear_attn_config")
    heads = own.count("num_heads", fields.count("linear_num_heads"))
    dim = own.count("head_dim", fields.count("linear_head_dim", 128))
    width = own.count("short_conv_kernel_size", fields.count("linear_conv_kernel_dim", 4), least=2)
    return DeltaNetConfig(heads, heads, dim, dim, width, gate="sigmoid", decays_by_row=True)


def unturned_attention(fields: Fields) -> AttentionConfig:
    attention = deepseek_v3.latent_attention(fields.without("rope_parameters", "rope_scaling"))
    return replace(attention, rope=Rope(1.0, fraction=0.0))


def _recurrent_layers(fields: Fields) -> list[bool]:
    own = fields.within("linear_attn_config")
    numbers = range(1, common.depth(fields) + 1)
    usual = [number for number in numbers if number == 1 or number % 4 != 1]
    delta = common.layer_numbers(own, "kda_layers", usual)
    if fields.get("layer_types") is None:
        full = common.layer_numbers(own, "full_attn_layers", set(numbers) - set(usual))
        if any((number in delta) == (number in full) for number in numbers):
            own.refuse(
                "kda_layers", "each layer, from 1, must be either there or in full_attn_layers"
            )
    return common.sliding_layers(fields, lambda index: index + 1 in delta, "linear_attention")


def _read(fields: Fields) -> ModelConfig:
    given = {usual: fields.get(own) for own, usual in _SPELLINGS.items()}
    fields = Fields(
        fields.values | {k: v for k, v in given.items() if v is not None}, FAMILY.defaults
    )
    fields.only("mla_use_nope", True)
    mixers = unturned_attention(fields), delta_attention(fields)
    mlps = common.mlp(fields), deepseek_v3.sigmoid_experts(fields)
    routed = common.expert_layers(fields, fields.count("first_k_dense_replace", 1, least=0))
    layers = [
        common.layer(fields, mixers[recurs], mlps[has_experts], names=_NAMES)
        for recurs, has_experts in zip(_recurrent_layers(fields), routed, strict=True)
    ]
    return common.model(fields, layers)


DELTA_TENSORS: tensors.Table = {
    **{
        f"{{attention}}/{ours}_taps": (f"self_attn.{ours[0]}_conv1d.weight", Form.REVERSED)
        for ours in ("query", "key", "value")
    },
    **{
        f"{{attention}}/{name}_proj/kernel": (f"self_attn.{name}_proj.weight", Form.LINEAR)
        for name in ("b", "f_a", "f_b", "g_a", "g_b")
    },
    **tensors.linear("{attention}/out_proj", "self_attn.o_proj"),
    **tensors.norm("{attention}/norm/rms_norm", "self_attn.o_norm"),
    "{attention}/A_log": ("self_attn.A_log", Form.FLAT),
    "{attention}/dt_bias": ("self_attn.dt_bias", Form.FLAT),
}
ROUTER_BIAS = ("mlp/MoeBlock_0/gate/bias",)

FAMILY = dataclasses.replace(
    _V3,
    model_type=_TYPE,
    architecture="KimiLinearForCausalLM",
    defaults={
        **_V3.defaults,
        **common.default_sizes(vocab=163_840, hidden=2304, mlp=9216, layers=27, heads=32),
        "linear_num_heads": 32,
        "max_position_embeddings": 1_048_576,
        "moe_intermediate_size": 1024,
        "n_group": 1,
        "q_lora_rank": None,
        "rms_norm_eps": 1e-5,
        "routed_scaling_factor": 2.446,
        "topk_group": 1,
    },
    read=_read,
    tensors={
        **_V3.tensors,
        **DELTA_TENSORS,
        **tensors.experts("{mlp}/MoeBlock_0", "mlp", ("w1", "w3", "w2")),
        "{mlp}/MoeBlock_0/gate/bias": _V3.tensors["{mlp}/MoeBlock_0/gate/bias"],
        "{attention}/A_log": ("self_attn.A_log", Form.BY_HEAD),
    },
    renamed_tensors={".forget_gate.": "."},
    fused_in_memory={".conv1d.weight": tuple(f".{part}_conv1d.weight" for part in "qkv")},
    published_names={r"\.block_sparse_moe\.": ".mlp."},
    unread_tensors=lambda config, names: [],
    mtp_tensors=None,
    aliases=(),
    wrappers=(),
    maxtext=layout_only.model(
        _TYPE, router_bias=ROUTER_BIAS, scans=lambda config: False, sizes=lambda shapes: {}
    ),
)
