"""DeepSeek V2: V3 with softmax routing, whose weights are not normalized, and no router bias."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from maxtext_vllm.families import common, deepseek_v3
from maxtext_vllm.families.common.family import ANY_NAME, Family
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.model.architecture import LayerConfig, ModelConfig, MoeConfig

_GROUPED = {"greedy": False, "group_limited_greedy": True}


def _moe(fields: Fields) -> MoeConfig:
    fields.only("scoring_func", "softmax")
    fields.only("norm_topk_prob", False)  # transformers ignores it, and vLLM does not.
    groups = {}
    if fields.choice("topk_method", _GROUPED, "greedy"):
        groups = {"groups": fields.count("n_group"), "topk_group": fields.count("topk_group")}
    scale = fields.number("routed_scaling_factor", 1.0)
    return deepseek_v3.experts(fields, normalize=False, scale=scale, **groups)


def _read(fields: Fields) -> ModelConfig:
    fields.only("mlp_bias", False)
    fields.only("rope_interleave", True)
    if fields.get("num_experts") is not None:  # To transformers, another name for the same field.
        fields = Fields(fields.values | {"n_routed_experts": fields.count("num_experts")})
    return deepseek_v3.read(fields, _moe)


def _without_groups(config: ModelConfig, name: str, settings: Mapping[str, Any]) -> ModelConfig:
    def changed(layer: LayerConfig) -> LayerConfig:
        if not isinstance(layer.mlp, MoeConfig):
            return layer
        mlp = dataclasses.replace(layer.mlp, groups=1, topk_group=1)
        return dataclasses.replace(layer, mlp=mlp)

    return dataclasses.replace(config, layers=tuple(map(changed, config.layers)))


_V3 = deepseek_v3.FAMILY

FAMILY = Family(
    model_type="deepseek_v2",
    architecture="DeepseekV2ForCausalLM",
    defaults={
        **_V3.defaults,
        **common.default_sizes(vocab=102_400, hidden=4096, mlp=11_008, layers=32, heads=32),
        "first_k_dense_replace": 0,
        "max_position_embeddings": 2048,
        "moe_intermediate_size": 1407,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,  # transformers has no default.
    },
    read=_read,
    tensors=_V3.tensors,
    maxtext=dataclasses.replace(
        _V3.maxtext,
        name_pattern=r"deepseek2-.+",
        default_name="deepseek2-16b",
        example_names=(),
        hub_names={"deepseek2-16b": "deepseek-ai/DeepSeek-V2-Lite"},
        normalizes_routing=False,
        own_maths=_without_groups,
        own_maths_fields=lambda config: {"topk_method": "greedy"},
        unrecorded=lambda config, model_name: {},
        router_bias=(),
        presets={
            ANY_NAME: {
                **_V3.maxtext.presets[ANY_NAME],
                "num_experts_per_tok": 6,
                "routed_scaling_factor": 1.0,
                "mscale": 0.707,
            },
            "deepseek2-236b": {"routed_scaling_factor": 16.0},
        },
    ),
)
