"""MaxText's architecture keys: what each is for a given model, and whether a user's agree."""

import math
from collections.abc import Mapping
from typing import Any

from maxtext_vllm.config import Config
from maxtext_vllm.config.maxtext_keys import FAMILY_DEFAULTS
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families import check_dtype, family_of, read_config
from maxtext_vllm.families.common import maxtext_rope
from maxtext_vllm.model.architecture import (
    AttentionConfig,
    ClampedSwiglu,
    MlpConfig,
    ModelConfig,
    MoeConfig,
    YarnScaling,
)
from maxtext_vllm.weights.maxtext import conventions


def maxtext_settings(config: ModelConfig) -> dict[str, Any]:
    """Returns the keys that describe this model to MaxText, except those that cannot matter."""
    return {key: value for key, value in _described(config).items() if value is not None}


def _described(config: ModelConfig) -> dict[str, Any]:
    """Returns MaxText's keys for this model, with None for a key whose value does not matter."""
    vocab = config.vocab
    names = config.layers[0].names
    mlps = [layer.mlp for layer in config.layers]
    dense = next((mlp for mlp in mlps if isinstance(mlp, MlpConfig)), None)
    moe = next((mlp for mlp in mlps if isinstance(mlp, MoeConfig)), None)
    settings: dict[str, Any] = {
        "decoder_block": family_of(config).maxtext.decoder_block,
        "vocab_size": vocab.size,
        "base_emb_dim": vocab.embed_dim,
        "base_num_decoder_layers": len(set(config.blocks)),
        "normalization_layer_epsilon": vocab.norm.epsilon,
        "logits_via_embedding": vocab.tied,
        "final_logits_soft_cap": vocab.soft_cap or 0.0,
        "use_post_attn_norm": bool(names.attention_norm and names.attention_output_norm),
        "use_post_ffw_norm": bool(names.mlp_norm and names.mlp_output_norm),
        **(_attention(config.attentions) if config.attentions else {}),
    }
    if dense:
        settings["base_mlp_dim"] = dense.width
    if moe:
        settings |= _moe(moe, dense_layers=mlps.index(moe))
    else:
        settings["num_experts"] = 1
    any_mlp = moe.expert if moe else dense
    assert any_mlp is not None
    settings["mlp_bias"] = any_mlp.bias
    if isinstance(any_mlp.activation, ClampedSwiglu):
        settings["mlp_activations_limit"] = any_mlp.activation.limit
    else:
        theirs = {"gelu_tanh": "gelu", "gelu": "gelu (exact, which MaxText lacks)"}
        settings["mlp_activations"] = [theirs.get(any_mlp.activation, any_mlp.activation), "linear"]
    return {**settings, **family_of(config).maxtext.settings(config)}


def _attention(layers: list[AttentionConfig]) -> dict[str, Any]:
    local = next((layer for layer in layers if layer.window), None)
    full = next((layer for layer in layers if not layer.window), None)
    attention = full or layers[0]
    settings: dict[str, Any] = {
        "base_num_query_heads": attention.heads,
        "base_num_kv_heads": attention.kv_heads,
        "attention_bias": attention.qkv_bias,
        "attention_sink": attention.sinks,
        "attn_logits_soft_cap": attention.soft_cap or 0.0,
    }
    if local and attention.qk_norm:
        settings["local_rope_max_timescale"] = local.rope.theta
    if full or not attention.qk_norm:
        settings["rope_max_timescale"] = attention.rope.theta
        settings["rope_linear_scaling_factor"] = attention.rope.linear_factor
    if local:
        settings["sliding_window_size"] = local.window
    if isinstance(yarn := attention.rope.scaling, YarnScaling):
        settings |= {
            "rope_type": "yarn",
            "rope_factor": yarn.factor,
            "original_max_position_embeddings": yarn.original_length,
            "beta_fast": yarn.beta_fast,
            "beta_slow": yarn.beta_slow,
            "rope_truncate": yarn.truncate,
            "rope_interleave": attention.rope.interleaved,
            "rope_attention_scaling": yarn.amplitude != 1,
        }
    if not (latent := attention.latent):
        kind = "global" if full else "local_sliding"
        return settings | {"head_dim": attention.head_dim, "attention_type": kind}
    if isinstance(yarn, YarnScaling) and yarn.factor > 1:
        amplitude = (attention.query_scale * attention.head_dim**0.5) ** 0.5
        settings["mscale"] = round((amplitude - 1) / (0.1 * math.log(yarn.factor)), 9) or None
    return settings | {
        "attention_type": "mla",
        "q_lora_rank": latent.q_rank or 0,
        "kv_lora_rank": latent.kv_rank,
        "qk_nope_head_dim": attention.head_dim - latent.rope_dim,
        "qk_rope_head_dim": latent.rope_dim,
        "v_head_dim": latent.value_dim,
    }


def _moe(moe: MoeConfig, dense_layers: int) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "num_experts": moe.experts,
        "num_experts_per_tok": moe.top_k,
        "base_moe_mlp_dim": moe.expert.width,
    }
    if not moe.shared:
        return settings
    if moe.sharing != "summed" or moe.apply_router_weight_on_input:
        return settings | {"shared_experts": moe.shared.width // moe.expert.width}
    grouped = moe.topk_group < moe.groups
    return settings | {
        "first_num_dense_layers": dense_layers,
        "shared_experts": moe.shared.width // moe.expert.width,
        "routed_scaling_factor": moe.scale,
        "routed_score_func": moe.scoring,
        "n_routing_groups": moe.groups if grouped else -1,
        "topk_routing_group": moe.topk_group if grouped else -1,
    }


def check_overrides(config: ModelConfig, given: Mapping[str, Any]) -> None:
    """Raises if one of the given keys contradicts config.json, which is the authority."""
    settings = {"rope_type": "default", **FAMILY_DEFAULTS, **_described(config)}
    for key, value in given.items():
        ours = settings.get(key)
        if ours is None:
            continue
        padded = key == "vocab_size" and value > ours
        by_name = key == "rope_type" and ours == "default" and maxtext_rope.has_fixed_scaling(value)
        close = isinstance(ours, float) and math.isclose(ours, value, rel_tol=1e-6)
        if value != ours and not (padded or by_name or close):
            raise ConfigError(
                f"{key}={value!r} contradicts config.json, which gives {ours!r}. Drop the setting, "
                "or use the config.json of the model that was trained."
            )


def checked_config(values: Mapping[str, Any], settings: Config) -> ModelConfig:
    """Returns config.json's model. Raises unless the MaxText settings agree with it."""
    config = read_config(values)
    if settings.model_name:
        conventions.check_name(config, settings.model_name)
    check_overrides(config, settings.architecture)
    check_dtype(config, settings.dtype)
    if settings.load_format == "dummy" and settings.load_parameters_path:
        raise ConfigError(
            "load_format=dummy asks for random weights, and load_parameters_path for a checkpoint. "
            "Drop one of them."
        )
    return config
