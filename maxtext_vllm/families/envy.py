"""MaxText's Envy: a dense layer, then one with experts, in turn. transformers does not have it."""

import dataclasses
from typing import Any

from maxtext_vllm.families import common, qwen3_moe
from maxtext_vllm.families.common import tensors
from maxtext_vllm.families.common.family import ANY_NAME, OWN_ARCHITECTURE, Family, MaxTextModel
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.shapes import LayerShapes, Sizes
from maxtext_vllm.model.architecture import LayerNames, ModelConfig

_PERIOD = 2
_OUTPUT_NORM = "post_ffw_norm"


def _read(fields: Fields) -> ModelConfig:
    fields.only("interleave_moe_layer_step", _PERIOD)
    if common.depth(fields) % _PERIOD:
        fields.refuse("num_hidden_layers", "it must be even")
    attention = common.attention(fields, qk_norm=fields.flag("use_qk_norm"))
    names = LayerNames(mlp_output_norm=_OUTPUT_NORM if fields.flag("use_post_ffw_norm") else None)
    moe = common.moe(fields, common.mlp(fields, "moe_intermediate_size"), "num_local_experts")
    pair = [
        common.layer(fields, attention, common.mlp(fields), names=names),
        common.layer(fields, attention, moe, names=dataclasses.replace(names, mlp="MoeBlock_0")),
    ]
    return common.model(fields, pair * (common.depth(fields) // _PERIOD))


def _sizes(shapes: LayerShapes) -> Sizes:
    return qwen3_moe.FAMILY.maxtext.sizes(shapes) | {
        "use_qk_norm": bool(shapes.find("query_norm/scale", ())),
        "use_post_ffw_norm": bool(shapes.find(f"{_OUTPUT_NORM}/scale", ())),
    }


def _settings(config: ModelConfig) -> dict[str, Any]:
    return {"interleave_moe_layer_step": _PERIOD, "use_qk_norm": config.attentions[0].qk_norm}


FAMILY = Family(
    model_type="envy",
    architecture=OWN_ARCHITECTURE,
    in_transformers=False,
    defaults={},
    read=_read,
    tensors={
        **qwen3_moe.FAMILY.tensors,
        **tensors.norm("{mlp_output_norm}", "post_feedforward_layernorm"),
    },
    maxtext=MaxTextModel(
        decoder_block="envy",
        name_pattern=r"envy-.+",
        default_name="envy-switch-base",
        normalizes_tied_logits=True,
        settings=_settings,
        scan_period=_PERIOD,
        marker="layers_1/MoeBlock_0",
        second_marker="layers_0/mlp/wo",
        sizes=_sizes,
        presets={ANY_NAME: {"rope_max_timescale": 5e5, "num_experts_per_tok": 1}},
    ),
)
