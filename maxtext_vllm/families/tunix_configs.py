"""What Tunix 0.1.8's own models compute, from their configs. It is not always what those say."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families import read_config
from maxtext_vllm.model.architecture import ModelConfig

_MAX_POSITIONS = 2**20  # Tunix's models have no limit.
_LLAMA_ROPE_THETA = 1_000_000


def _read(model_type: str, config: Any, vocab_size: int, **fields: Any) -> ModelConfig:
    sizes = {
        "vocab_size": vocab_size,
        "hidden_size": config.embed_dim,
        "intermediate_size": config.hidden_dim,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_dim,
        "max_position_embeddings": _MAX_POSITIONS,
    }
    return read_config({"model_type": model_type, **sizes, **fields})


def _llama(config: Any) -> ModelConfig:
    if config.rope_theta != _LLAMA_ROPE_THETA:
        raise ConfigError(
            f"Tunix's Llama3 ignores its rope_theta of {config.rope_theta} and has no RoPE "
            "scaling, so it is not the published model. Use TunixMaxTextAdapter(load_model(...)). "
            f"To keep what Tunix computes, set rope_theta={_LLAMA_ROPE_THETA} in its config."
        )
    return _read(
        "llama",
        config,
        config.vocab_size,
        rope_theta=_LLAMA_ROPE_THETA,
        rms_norm_eps=config.norm_eps,
        tie_word_embeddings=config.weight_tying,
    )


def _qwen(model_type: str, config: Any, **fields: Any) -> ModelConfig:
    return _read(
        model_type,
        config,
        config.vocab_size,
        rope_theta=config.rope_theta,
        rms_norm_eps=config.norm_eps,
        tie_word_embeddings=config.use_tied_embedding,
        **fields,
    )


def _qwen3(config: Any) -> ModelConfig:
    if config.num_experts is None:
        return _qwen("qwen3", config)
    return _qwen(
        "qwen3_moe",
        config,
        num_experts=config.num_experts,
        num_experts_per_tok=config.num_experts_per_tok,
        moe_intermediate_size=config.hidden_dim,
        norm_topk_prob=True,
    )


def _gemma(config: Any) -> ModelConfig:
    """Reads Gemma 1 or 2. Gemma 1 is Gemma 2 with no windows, soft caps or norms on outputs."""
    kinds = tuple(config.attention_types)[: config.num_layers]
    slides = [kind.name == "LOCAL_SLIDING" for kind in kinds]
    model = _read(
        "gemma2",
        config,
        config.num_embed,
        layer_types=["sliding_attention" if each else "full_attention" for each in slides],
        sliding_window=config.sliding_window_size,
        query_pre_attn_scalar=config.head_dim,
        attn_logit_softcapping=config.attn_logits_soft_cap,
        final_logit_softcapping=config.final_logit_softcap,
    )
    absent: dict[str, Any] = {}
    if not config.use_post_attn_norm:
        absent["attention_output_norm"] = None
    if not config.use_post_ffw_norm:
        absent["mlp_output_norm"] = None
    layers = (
        dataclasses.replace(layer, names=dataclasses.replace(layer.names, **absent))
        for layer in model.layers
    )
    return dataclasses.replace(model, layers=tuple(layers))


def _gemma3(config: Any) -> ModelConfig:
    if config.vision_config is not None:
        raise ConfigError("The sampler takes no images. Make Tunix's Gemma3 with text_only=True.")
    scalars = {
        "BY_ONE_OVER_SQRT_HEAD_DIM": config.head_dim,
        "BY_ONE_OVER_SQRT_EMBED_DIM_DIV_NUM_HEADS": config.embed_dim // config.num_heads,
    }

    def rope(theta: float, factor: float) -> dict[str, Any]:
        return {"rope_type": "linear", "rope_theta": theta, "factor": factor}

    return _read(
        "gemma3_text",
        config,
        config.num_embed,
        sliding_window=config.sliding_window_size,
        query_pre_attn_scalar=scalars[config.query_pre_attn_norm.name],
        rope_parameters={
            "sliding_attention": rope(config.local_base_frequency, config.local_scale_factor),
            "full_attention": rope(config.global_base_frequency, config.global_scale_factor),
        },
    )


READERS: dict[str, Callable[[Any], ModelConfig]] = {
    "tunix.models.llama3.model.Llama3": _llama,
    "tunix.models.qwen2.model.Qwen2": functools.partial(_qwen, "qwen2"),
    "tunix.models.qwen3.model.Qwen3": _qwen3,
    "tunix.models.gemma.model.Gemma": _gemma,
    "tunix.models.gemma3.model.Gemma3": _gemma3,
}
"""The reader of each model's config, by the full name of the model's class."""
