"""Gemma 2: four norms a layer, a scaled embedding, soft caps, and alternating sliding windows."""

from collections.abc import Iterable
from typing import Any

from maxtext_vllm.families import common
from maxtext_vllm.families.common import tensors
from maxtext_vllm.families.common.family import (
    ANY_NAME,
    Family,
    MaxTextModel,
    TrainingRun,
    folded_query_scale,
)
from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.model.architecture import LayerConfig, LayerNames, ModelConfig, Norm

# Published multimodal configs leave out even the sizes that equal these.
DEFAULTS = {
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_hidden_layers": 26,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
TENSORS: tensors.Table = {
    **tensors.DECODER_LAYER,
    **tensors.norm("{attention_output_norm}", "post_attention_layernorm"),
    **tensors.norm("{mlp_norm}", "pre_feedforward_layernorm"),
    **tensors.norm("{mlp_output_norm}", "post_feedforward_layernorm"),
}
NO_SOFT_CAPS = {"attn_logit_softcapping": None, "final_logit_softcapping": None}

# A MaxText layer holds two of the model's: a sliding one, then a full one.
_SUFFIXES = ("_local", "_global")


def layer(fields: Fields, slides: bool, suffix: str = "", **attention_features: Any) -> LayerConfig:
    attention = common.attention(
        fields,
        query_scale=fields.number("query_pre_attn_scalar") ** -0.5,
        window=fields.optional_count("sliding_window") if slides else None,
        **common.biases(fields),
        **attention_features,
    )
    names = LayerNames(
        attention=f"self_attention{suffix}",
        mlp=f"mlp{suffix}",
        attention_norm=f"pre_self_attention_norm{suffix}",
        mlp_norm=f"pre_ffw_norm{suffix}",
        attention_output_norm=f"post_self_attention_norm{suffix}",
        mlp_output_norm=f"post_ffw_norm{suffix}",
    )
    norm = Norm(fields.number("rms_norm_eps", 1e-6), offset=1.0)
    mlp = common.mlp(fields, activation="hidden_activation")
    return common.layer(fields, attention, mlp, norm=norm, names=names)


def model(fields: Fields, layers: list[LayerConfig], blocks: Iterable[str] = ()) -> ModelConfig:
    return common.model(
        fields,
        layers,
        blocks,
        embedding_scale=fields.count("hidden_size") ** 0.5,
        soft_cap=fields.optional_number("final_logit_softcapping"),
    )


def _read(fields: Fields) -> ModelConfig:
    soft_cap = fields.optional_number("attn_logit_softcapping")
    sliding = common.sliding_layers(fields, lambda index: index % 2 == 0)
    layers = [
        layer(fields, slides, _SUFFIXES[index % 2], soft_cap=soft_cap)
        for index, slides in enumerate(sliding)
    ]
    blocks = [f"layers_{index // 2}" for index in range(len(layers))]
    return model(fields, layers, blocks)


def _config_fields(run: TrainingRun) -> dict[str, Any]:
    return {"query_pre_attn_scalar": run.sizes["head_dim"], **NO_SOFT_CAPS}


FAMILY = Family(
    model_type="gemma2",
    architecture="Gemma2ForCausalLM",
    defaults={
        **DEFAULTS,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "max_position_embeddings": 8192,
        "vocab_size": 256_000,
    },
    read=_read,
    tensors=TENSORS,
    maxtext=MaxTextModel(
        decoder_block="gemma2",
        name_pattern=r"gemma2-.+",
        default_name="gemma2-2b",
        hub_names={
            "gemma2-2b": "google/gemma-2-2b",
            "gemma2-9b": "google/gemma-2-9b",
            "gemma2-27b": "google/gemma-2-27b",
        },
        query_scale=folded_query_scale,
        normalizes_tied_logits=True,
        layer_suffixes=_SUFFIXES,
        window_period=lambda model_name: 2,
        marker="self_attention_local",
        presets={
            ANY_NAME: {
                "normalization_layer_epsilon": 1e-6,
                "sliding_window_size": 4096,
                "attn_logits_soft_cap": 50.0,
                "final_logits_soft_cap": 30.0,
            }
        },
        config_fields=_config_fields,
    ),
)
