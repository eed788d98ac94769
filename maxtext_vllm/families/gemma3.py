"""Gemma 3's text model: Gemma 2 with norms on queries and keys, and a RoPE for each layer type."""

from collections.abc import Collection
from typing import Any

from maxtext_vllm.families import common, gemma2
from maxtext_vllm.families.common import tensors
from maxtext_vllm.families.common.family import ANY_NAME, Family, MaxTextModel, TrainingRun
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.families.common.rope import read_rope, rope_fields, ropes_by_layer_type
from maxtext_vllm.families.common.wrappers import Wrapper
from maxtext_vllm.model.architecture import AttentionConfig, ModelConfig, Rope

_PERIOD = 6

# MaxText scales this model's queries by embed / heads, and every other's by the head size.
_SCALED_BY_WIDTH = "gemma3-27b"


def _rope(fields: Fields, slides: bool) -> Rope:
    by_layer_type = ropes_by_layer_type(fields)
    if slides:
        theta = fields.number("rope_local_base_freq", 10_000)
        values = {"rope_theta": theta, **by_layer_type.mapping("sliding_attention")}
    else:
        values = {**by_layer_type.mapping("full_attention"), **fields.mapping("rope_scaling")}
    return read_rope(rope_fields(fields, values))


def _read(fields: Fields) -> ModelConfig:
    fields.only("attn_logit_softcapping", None)
    period = fields.count("sliding_window_pattern", _PERIOD)
    layers = [
        gemma2.layer(fields, slides, qk_norm=True, two_way=True, rope=_rope(fields, slides))
        for slides in common.sliding_layers(fields, lambda index: (index + 1) % period != 0)
    ]
    return gemma2.model(fields, layers)


def _vision_tensors(config: ModelConfig, names: Collection[str]) -> list[str]:
    return [r"(model\.)?(vision_tower|multi_modal_projector)\..*"]


def _name_for(config: ModelConfig) -> str | None:
    attention = config.attentions[0]
    return None if attention.query_scale == attention.head_dim**-0.5 else _SCALED_BY_WIDTH


def _query_scale(attention: AttentionConfig, embed_dim: int, model_name: str) -> float:
    if model_name == _SCALED_BY_WIDTH:
        return (embed_dim // attention.heads) ** -0.5
    return attention.head_dim**-0.5


def _config_fields(run: TrainingRun) -> dict[str, Any]:
    scalar = run.sizes["head_dim"]
    if run.model_name == _SCALED_BY_WIDTH:
        scalar = run.sizes["hidden_size"] // run.sizes["num_attention_heads"]
    local_theta = run.settings.get("local_rope_max_timescale", -1)
    if local_theta <= 0:
        local_theta = run.rope_parameters["rope_theta"]
    return {
        "rope_parameters": {
            "full_attention": run.rope_parameters,
            "sliding_attention": {"rope_type": "default", "rope_theta": local_theta},
        },
        "query_pre_attn_scalar": scalar,
        **gemma2.NO_SOFT_CAPS,
    }


FAMILY = Family(
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    wrappers=(Wrapper("gemma3"),),
    overflows_float16=True,
    defaults={
        **gemma2.DEFAULTS,
        "max_position_embeddings": 131_072,
        "rope_theta": 1e6,
        "vocab_size": 262_208,
    },
    read=_read,
    tensors={**gemma2.TENSORS, **tensors.QK_NORMS},
    unread_tensors=_vision_tensors,
    maxtext=MaxTextModel(
        decoder_block="gemma3",
        name_pattern=r"gemma3-.+",
        default_name="gemma3-4b",
        hub_names={
            "gemma3-4b": "google/gemma-3-4b-it",
            "gemma3-12b": "google/gemma-3-12b-it",
            "gemma3-27b": "google/gemma-3-27b-it",
        },
        name_for=_name_for,
        query_scale=_query_scale,
        normalizes_tied_logits=True,
        dropped_token_ids=64,  # In the multimodal models these are for images.
        scan_period=_PERIOD,
        pipeline_repeats_first_layer=True,
        window_period=lambda model_name: _PERIOD,
        marker="pre_ffw_norm/",  # Gemma 2's name has a suffix.
        presets={
            ANY_NAME: {
                "rope_max_timescale": 1e6,
                "normalization_layer_epsilon": 1e-6,
                "sliding_window_size": 1024,
                "local_rope_max_timescale": 1e4,
                "rope_linear_scaling_factor": 8.0,
            }
        },
        config_fields=_config_fields,
    ),
)
