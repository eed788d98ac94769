"""OLMo 3: norms after each branch and none before, and one norm over all of a token's heads."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from maxtext_vllm.families import common
from maxtext_vllm.families.common import tensors
from maxtext_vllm.families.common.family import ANY_NAME, Family, MaxTextModel, TrainingRun
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.rope import (
    read_rope,
    rope_fields,
    rope_values,
    ropes_by_layer_type,
)
from maxtext_vllm.model.architecture import LayerNames, ModelConfig, Rope

_PERIOD = 4
_THETA = 5e5
_LAYER_TYPES = "sliding_attention", "full_attention"
_NAMES = LayerNames(
    attention="attention",
    attention_norm=None,
    mlp_norm=None,
    attention_output_norm="post_self_attention_layer_norm",
    mlp_output_norm="post_mlp_layer_norm",
)


def _rope(fields: Fields, slides: bool) -> Rope:
    """Returns a layer's RoPE.

    In transformers `rope_theta` and `rope_scaling` reach only the layers with full attention.
    """
    by_layer_type = ropes_by_layer_type(fields)
    if slides:
        values = {"rope_theta": _THETA, **by_layer_type.mapping("sliding_attention")}
    else:
        values = {**by_layer_type.mapping("full_attention"), **fields.mapping("rope_scaling")}
    return read_rope(rope_fields(fields, values))


def _read(fields: Fields) -> ModelConfig:
    layers = []
    for slides in common.sliding_layers(fields, lambda index: (index + 1) % _PERIOD != 0):
        attention = common.attention(
            fields,
            rope=_rope(fields, slides),
            window=fields.optional_count("sliding_window") if slides else None,
            qk_norm=True,
            norm_spans_heads=True,
            **common.biases(fields),
        )
        layers.append(common.layer(fields, attention, common.mlp(fields), names=_NAMES))
    return common.model(fields, layers)


def _one_rope(config: ModelConfig, name: str, settings: Mapping[str, Any]) -> ModelConfig:
    """Returns the model as MaxText runs it: the sliding layers get the full layers' YaRN too."""
    full = next((each for each in config.attentions if not each.window), config.attentions[0])
    rope = full.rope
    if settings.get("rope_type", "default" if name.endswith("-pt") else "yarn") == "default":
        rope = dataclasses.replace(rope, scaling=None)
    return config.with_attentions(lambda each: dataclasses.replace(each, rope=rope))


def _one_rope_fields(config: ModelConfig) -> dict[str, Any]:
    rope = rope_values(config.attentions[0].rope)
    return {"rope_parameters": dict.fromkeys(_LAYER_TYPES, rope), "rope_scaling": None}


def _settings(config: ModelConfig) -> dict[str, Any]:
    scaled = any(each.rope.scaling for each in config.attentions)
    return {"local_rope_max_timescale": None, "rope_type": "yarn" if scaled else "default"}


def _config_fields(run: TrainingRun) -> dict[str, Any]:
    return {"rope_parameters": dict.fromkeys(_LAYER_TYPES, run.rope_parameters)}


FAMILY = Family(
    model_type="olmo3",
    architecture="Olmo3ForCausalLM",
    defaults={
        **common.default_sizes(vocab=50_304, hidden=4096, mlp=11_008, layers=32, heads=32),
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "rope_theta": _THETA,
        "sliding_window": 4096,
    },
    read=_read,
    tensors={
        **tensors.DECODER_LAYER,
        **tensors.QK_NORMS,
        **tensors.norm("{attention_output_norm}", "post_attention_layernorm"),
        **tensors.norm("{mlp_output_norm}", "post_feedforward_layernorm"),
    },
    maxtext=MaxTextModel(
        decoder_block="olmo3",
        name_pattern=r"olmo3-.+",
        default_name="olmo3-7b",
        hub_names={
            "olmo3-7b": "allenai/Olmo-3-7B-Instruct",
            "olmo3-7b-pt": "allenai/Olmo-3-1025-7B",
            "olmo3-32b": "allenai/Olmo-3-32B-Think",
        },
        own_maths=_one_rope,
        own_maths_fields=_one_rope_fields,
        settings=_settings,
        normalizes_tied_logits=False,
        scan_period=_PERIOD,
        window_period=lambda model_name: _PERIOD,
        marker="post_mlp_layer_norm",
        presets={
            ANY_NAME: {
                "rope_max_timescale": _THETA,
                "normalization_layer_epsilon": 1e-6,
                "sliding_window_size": 4096,
                "rope_type": "yarn",
                "rope_factor": 8,
                "original_max_position_embeddings": 8192,
            },
            "olmo3-7b-pt": {"rope_type": "default"},
        },
        yarn_fields={},
        config_fields=_config_fields,
    ),
)
