"""Hy4: sparse latent attention with a gate and sinks, in layers with independent streams."""

import dataclasses
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from maxtext_vllm.families import common, deepseek_v3, deepseek_v32
from maxtext_vllm.families.common import tensors
from maxtext_vllm.families.common.family import ANY_NAME, TrainingRun
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.shapes import LayerShapes, Sizes
from maxtext_vllm.families.common.tensors import Form
from maxtext_vllm.model.architecture import (
    AttentionConfig,
    LayerNames,
    MlpConfig,
    ModelConfig,
    Norm,
    Streams,
)

_GLM = deepseek_v32.GLM_FAMILY
_PERIOD = 4
_MOE_NAMES = LayerNames(mlp="moe_block")


def _attention(fields: Fields) -> AttentionConfig:
    common.by_layer(fields, "layer_types", dict.fromkeys(deepseek_v32.INDEXED, True), bool)
    fields.only("rope_interleave", False)
    latent = deepseek_v3.latent_attention(fields)
    attention = deepseek_v32.indexed(fields, latent, trailing=True)
    assert attention.indexer
    indexer = replace(attention.indexer, norm=Norm(fields.number("rms_norm_eps"), centered=True))
    return replace(attention, indexer=indexer, output_gate=True, sinks=True)


def _read(fields: Fields) -> ModelConfig:
    borrows = deepseek_v32.borrowing_layers(fields, lambda i: i > 0 and (i - 1) % _PERIOD > 0)
    attentions = deepseek_v32.sharing(fields, _attention(fields), borrows)
    moe = deepseek_v3.sigmoid_experts(fields)
    mlps = common.mlp(fields), replace(moe, expert=common.clamped(fields, moe.expert))
    names = LayerNames(), _MOE_NAMES
    count, magnitude = fields.count("hc_mult"), fields.number("hc_magnitude")
    streams = Streams(count, "independent", fields.number("hc_eps"), magnitude=magnitude)
    layers = [
        common.layer(fields, attention, mlps[routed], names=names[routed], streams=streams)
        for attention, routed in zip(attentions, common.expert_layers(fields, 1), strict=True)
    ]
    return common.model(fields, layers)


def _as_maxtext_runs_it(config: ModelConfig, name: str, settings: Mapping[str, Any]) -> ModelConfig:
    """MaxText has constants for the indexer's epsilon, and for the streams."""

    def attention(own: AttentionConfig) -> AttentionConfig:
        assert own.indexer
        return replace(own, indexer=replace(own.indexer, norm=Norm(1e-5, centered=True)))

    assert config.vocab.streams
    streams = replace(config.vocab.streams, epsilon=1e-6, magnitude=2.0)
    layers = (replace(layer.with_attention(attention), streams=streams) for layer in config.layers)
    return replace(config, vocab=replace(config.vocab, streams=streams), layers=tuple(layers))


def _num_dense(config: ModelConfig) -> int:
    return sum(isinstance(layer.mlp, MlpConfig) for layer in config.layers)


def _usual_indexers(num_dense: int, depth: int) -> list[str]:
    borrows = (max(index - num_dense, 0) % _PERIOD > 0 for index in range(depth))
    return ["shared" if each else "full" for each in borrows]


def _inexpressible(config: ModelConfig) -> dict[str, bool]:
    usual = "".join(kind[0] for kind in _usual_indexers(_num_dense(config), len(config.layers)))
    rope = config.attentions[0].rope
    return {
        "dense layers after experts": not deepseek_v32.dense_layers_come_first(config),
        "this order of indexers": deepseek_v32.share_pattern(config) != usual.upper(),
        "scaled RoPE": bool(rope.scaling) or rope.linear_factor != 1,
    }


def _settings(config: ModelConfig) -> dict[str, Any]:
    assert config.vocab.streams
    return deepseek_v32.indexer_settings(config) | {
        "mhc_expansion_rate": config.vocab.streams.count
    }


def _sizes(shapes: LayerShapes) -> Sizes:
    sizes = deepseek_v32.sizes(shapes)
    del sizes["first_k_dense_replace"]
    num_dense = sum("mlp/wo/kernel" in weights for weights in shapes.stacks.values())
    depth = sum(shapes.layer_counts.values())
    return sizes | {
        "hc_mult": shapes.find("attn_hc/fn")[1] // 2,
        "indexer_types": _usual_indexers(num_dense, depth),
        "mlp_layer_types": ["dense"] * num_dense + ["sparse"] * (depth - num_dense),
    }


def _config_fields(run: TrainingRun) -> dict[str, Any]:
    return {"index_topk": run.settings["indexer_topk"], "pad_token_id": None}


CONNECTIONS: tensors.Table = {
    f"{connection}/{name}": (f"{connection}.{name}", form)
    for connection in LayerNames().connections
    for name, form in (("fn", Form.LINEAR), ("base", Form.FLAT), ("scale", Form.FLAT))
}
HYPER_HEAD: tensors.Table = {
    f"decoder/hc_head/hc_{name}": (f"model.hc_head.hc_{name}", form)
    for name, form in (("fn", Form.LINEAR), ("base", Form.FLAT), ("scale", Form.FLAT))
}

FAMILY = dataclasses.replace(
    _GLM,
    model_type="hy_v4",
    architecture="HYV4ForCausalLM",
    defaults={
        **_GLM.defaults,
        **common.default_sizes(vocab=120_832, hidden=2816, mlp=6912, layers=34, heads=32),
        "hc_eps": 1e-6,
        "hc_magnitude": 2.0,
        "hc_mult": 4,
        "index_n_heads": 16,
        "max_position_embeddings": 262_144,
        "moe_intermediate_size": 768,
        "q_lora_rank": 1536,
        "rope_interleave": False,
        "routed_scaling_factor": 2.827,
        "swiglu_limit": 10.0,
    },
    read=_read,
    tensors={
        **deepseek_v32.TENSORS,
        **CONNECTIONS,
        **tensors.linear("{attention}/gate_proj", "self_attn.gate_proj"),
        "{attention}/sinks": ("self_attn.sinks", Form.FLAT),
    },
    outer_tensors=HYPER_HEAD,
    published_names={
        r"\.hc_pre\.": ".",
        r"\.hc_attn_layer\.hc_": ".attn_hc.",
        r"\.hc_mlp_layer\.hc_": ".ffn_hc.",
        r"\.hc_head\.hc_head_": ".hc_head.hc_",
        r"\.learnable_sink_param$": ".sinks",
        r"\.linear_gate\b": ".gate_proj",
    },
    stacked_experts="outputs first",
    unread_tensors=lambda config, names: [
        r"model\.mtp_layers\..*",
        *deepseek_v3.idle_indexers(config),
    ],
    mtp_tensors=None,
    maxtext=dataclasses.replace(
        _GLM.maxtext,
        decoder_block="hy4",
        name_pattern=r"hy4-.+",
        default_name="hy4-preview",
        name_for=lambda config: None,
        hub_names={"hy4-preview": "tencent/Hy4-preview"},
        latent_epsilon=1e-6,
        own_maths=_as_maxtext_runs_it,
        settings=_settings,
        scan_period=_PERIOD,
        scan_prefix=_num_dense,
        router_bias=(f"{_MOE_NAMES.mlp}/MoeBlock_0/gate/bias",),
        inexpressible=_inexpressible,
        marker="attn_hc/fn",
        sizes=_sizes,
        presets={
            ANY_NAME: {
                "indexer_topk": 2048,
                "mlp_activations_limit": 10.0,
                "num_experts_per_tok": 8,
                "rope_max_timescale": 1e7,
                "routed_scaling_factor": 2.827,
            }
        },
        yarn_fields=None,
        config_fields=_config_fields,
    ),
)
