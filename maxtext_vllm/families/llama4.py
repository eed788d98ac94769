"""Llama 4's text model: attention within chunks, some layers with no RoPE, one chosen expert."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from maxtext_vllm.families import common
from maxtext_vllm.families.common import maxtext_rope, tensors
from maxtext_vllm.families.common.family import ANY_NAME, Family, MaxTextModel, TrainingRun
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.rope import read_rope, rope_fields, rope_values
from maxtext_vllm.families.common.shapes import LayerShapes, Sizes, layer_sizes
from maxtext_vllm.families.common.wrappers import Wrapper
from maxtext_vllm.model.architecture import (
    AttentionConfig,
    LayerNames,
    ModelConfig,
    MoeConfig,
    QueryTemperature,
)

_PERIOD = 4
_MOE_NAMES = LayerNames(mlp="Llama4MoEBlock_0")
_MAXTEXT_TEMPERATURE = QueryTemperature(0.1, 8192)
_UNSCALED = "llama4-17b-128e"


def _attention(fields: Fields, turns: bool, chunked: bool) -> AttentionConfig:
    rope = read_rope(rope_fields(fields))
    temperature = None
    if not turns and fields.get("attn_temperature_tuning", True):  # Once published as a number.
        temperature = QueryTemperature(fields.number("attn_scale"), fields.count("floor_scale"))
    return common.attention(
        fields,
        rope=dataclasses.replace(rope, interleaved=True, fraction=float(turns)),
        chunk=fields.optional_count("attention_chunk_size") if chunked else None,
        unit_qk=turns and fields.flag("use_qk_norm", True),
        temperature=temperature,
        **common.biases(fields),
    )


def _read(fields: Fields) -> ModelConfig:
    depth = common.depth(fields)
    turns = common.rope_layers(fields)
    chunked = common.sliding_layers(fields, lambda index: turns[index], "chunked_attention")
    step = fields.count("interleave_moe_layer_step", 1)
    moe_layers = common.layer_numbers(fields, "moe_layers", range(step - 1, depth, step))
    expert = common.mlp(fields)
    routing: dict[str, Any] = {
        "scoring": "sigmoid",
        "normalize": False,
        "apply_router_weight_on_input": True,
    }
    moe = common.moe(fields, expert, "num_local_experts", shared=expert, **routing)
    dense = common.mlp(fields, "intermediate_size_mlp")
    layers = []
    for index in range(depth):
        attention = _attention(fields, turns[index], chunked[index])
        if index in moe_layers:
            layers.append(common.layer(fields, attention, moe, names=_MOE_NAMES))
        else:
            layers.append(common.layer(fields, attention, dense))
    return common.model(fields, layers)


def _with_constants(config: ModelConfig, name: str, settings: Mapping[str, Any]) -> ModelConfig:
    """Returns the model with MaxText's fixed numbers for RoPE's scaling and for the temperature.

    MaxText has no setting for them.
    """
    scaled = {"rope_use_scale": name != _UNSCALED, **settings}

    def changed(attention: AttentionConfig) -> AttentionConfig:
        rope_type = maxtext_rope.LLAMA31_ROPE_TYPE
        rope = maxtext_rope.as_maxtext_runs_it(attention.rope, rope_type, scaled)
        temperature = attention.temperature and _MAXTEXT_TEMPERATURE
        return dataclasses.replace(attention, rope=rope, temperature=temperature)

    return config.with_attentions(changed)


def _constants(config: ModelConfig) -> dict[str, Any]:
    return {
        "rope_parameters": rope_values(config.attentions[0].rope),
        "rope_scaling": None,
        "attn_scale": _MAXTEXT_TEMPERATURE.scale,
        "floor_scale": _MAXTEXT_TEMPERATURE.period,
    }


def _moe_step(config: ModelConfig) -> int:
    routed = (isinstance(layer.mlp, MoeConfig) for layer in config.layers)
    return next((index + 1 for index, found in enumerate(routed) if found), 0)


def _settings(config: ModelConfig) -> dict[str, Any]:
    first = config.attentions[0]
    return {
        "chunk_attn_window_size": first.chunk or 0,
        "interleave_moe_layer_step": _moe_step(config),
        "nope_layer_interval": _PERIOD,
        "temperature_tuning": len(config.layers) < _PERIOD
        or any(each.temperature for each in config.attentions),
        "use_qk_norm": first.unit_qk,
    }


def _inexpressible(config: ModelConfig) -> dict[str, bool]:
    step = _moe_step(config)
    pattern = [isinstance(layer.mlp, MoeConfig) for layer in config.layers]
    usual = [step and (index + 1) % step == 0 for index in range(len(pattern))]
    return {
        "this order of dense layers and experts": pattern != usual or step not in (1, 2, 4),
        "RoPE in other layers than the chunked ones": any(
            bool(each.chunk) != bool(each.rope.fraction) for each in config.attentions
        ),
    }


def _vision_tensors(config: ModelConfig, names: Collection[str]) -> list[str]:
    return [r"(model\.)?(vision_model|multi_modal_projector)\..*"]


def _sizes(shapes: LayerShapes) -> Sizes:
    sizes = layer_sizes(shapes)
    total = sum(shapes.layer_counts.values())
    routed = sum(n for name, n in shapes.layer_counts.items() if shapes.only(name).find("wi_0", ()))
    dense = shapes.find("mlp/wi_0/kernel", (sizes["intermediate_size"],))
    step = total // max(routed, 1)
    return sizes | {"intermediate_size_mlp": dense[-1], "interleave_moe_layer_step": step}


def _config_fields(run: TrainingRun) -> dict[str, Any]:
    return {
        "attention_chunk_size": run.settings["chunk_attn_window_size"],
        "attn_temperature_tuning": run.settings.get("temperature_tuning", True),
        "use_qk_norm": run.settings["use_qk_norm"],
    }


FAMILY = Family(
    model_type="llama4_text",
    architecture="Llama4ForCausalLM",
    wrappers=(Wrapper("llama4"),),
    defaults={
        **common.default_sizes(vocab=202_048, hidden=5120, mlp=8192, layers=48, heads=40),
        "attention_chunk_size": 8192,
        "attn_scale": 0.1,
        "floor_scale": 8192,
        "head_dim": 128,
        "intermediate_size_mlp": 16_384,
        "max_position_embeddings": 131_072,
        "num_experts_per_tok": 1,
        "num_key_value_heads": 8,
        "num_local_experts": 16,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
    },
    read=_read,
    own_fields=("attention_chunk_size",),
    tensors={
        **tensors.DECODER_LAYER,
        **tensors.mlp("{mlp}", "feed_forward"),
        **tensors.mlp("{mlp}/shared_experts", "feed_forward.shared_expert"),
        **tensors.experts("{mlp}/MoeBlock_0", "feed_forward", router="router"),
    },
    stacked_experts="inputs first",
    unread_tensors=_vision_tensors,
    maxtext=MaxTextModel(
        decoder_block="llama4",
        name_pattern=r"llama4-.+",
        default_name="llama4-17b-16e",
        name_for=lambda config: None if config.attentions[0].rope.scaling else _UNSCALED,
        normalizes_routing=False,
        own_maths=_with_constants,
        own_rope=True,
        own_maths_fields=_constants,
        settings=_settings,
        scan_period=_PERIOD,
        window_period=lambda model_name: _PERIOD,
        inexpressible=_inexpressible,
        marker=_MOE_NAMES.mlp,
        sizes=_sizes,
        presets={
            ANY_NAME: {
                "rope_max_timescale": 5e5,
                "rope_type": maxtext_rope.LLAMA31_ROPE_TYPE,
                "num_experts_per_tok": 1,
                "chunk_attn_window_size": 8192,
                "use_qk_norm": True,
            },
            _UNSCALED: {"rope_use_scale": False, "use_qk_norm": False},
        },
        config_fields=_config_fields,
    ),
)
