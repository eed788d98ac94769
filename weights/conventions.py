"""What MaxText computes from a checkpoint's numbers, which depends on the model's name."""

import dataclasses
import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from maxtext_vllm.architecture import (
    AttentionConfig,
    LayerConfig,
    Llama3Scaling,
    ModelConfig,
    MoeConfig,
    VocabConfig,
)
from maxtext_vllm.errors import ConfigError

logger = logging.getLogger(__name__)

# For each family: the form of MaxText's names, and the one assumed when none is given.
_NAMES = {
    "llama": (r"llama(2|3|3\.1|3\.3)-.+", "llama2-7b"),
    "mistral": (r"mistral-.+", "mistral-7b"),
    "mixtral": (r"mixtral-.+", "mixtral-8x7b"),
    "qwen2": (r"qwen2(\.5)?-.+", "qwen2.5-7b"),
    "qwen3_moe": (r"qwen3-[\d.]+b-a\d+b.*", "qwen3-30b-a3b"),
    "qwen3": (r"qwen3-[\d.]+b(?!-a\d).*", "qwen3-8b"),
    "gemma2": (r"gemma2-.+", "gemma2-2b"),
    "gemma3_text": (r"gemma3-.+", "gemma3-4b"),
    "gpt_oss": (r"gpt-oss-.+", "gpt-oss-20b"),
    "deepseek_v3": (r"deepseek3-.+", "deepseek3-671b"),
}
LLAMA31_SCALING = Llama3Scaling(8.0, 1.0, 4.0, 8192)
_FOLDS_QUERY_SCALE = ("llama", "mistral", "mixtral", "gemma2")
_NORMALIZES_TIED_LOGITS = {"gemma2": True, "gemma3_text": True, "qwen2": False, "qwen3": False}


def family_of(model_name: str) -> str:
    for family, (pattern, _) in _NAMES.items():
        if re.fullmatch(pattern, model_name):
            return family
    examples = ", ".join(["llama3.1-8b", *(example for _, example in _NAMES.values())])
    raise ConfigError(
        f"model_name {model_name!r} is of no supported family. Use MaxText's name for the model, "
        f"such as: {examples}."
    )


def check_name(config: ModelConfig, model_name: str) -> None:
    if (family := family_of(model_name)) != config.family:
        raise ConfigError(
            f"model_name {model_name!r} is a {family} model, but config.json has model_type "
            f"{config.family!r}. Give the name and the config.json of one model."
        )


def usual_name(config: ModelConfig) -> str:
    """A MaxText name under which the maths is that of config.json."""
    attention = config.layers[0].attention
    if config.family == "llama" and isinstance(attention.rope.scaling, Llama3Scaling):
        return "llama3.1-8b"
    if config.family == "gemma3_text" and attention.query_scale != attention.head_dim**-0.5:
        return "gemma3-27b"
    return _NAMES[config.family][1]


def infer_name(config: ModelConfig) -> str:
    """For a checkpoint that came with no name."""
    name = usual_name(config)
    if name.startswith("llama3.1") and (len(config.layers), config.vocab.embed_dim) == (80, 8192):
        raise ConfigError(
            "This config.json fits both llama3.1-70b and llama3.3-70b, whose checkpoints MaxText "
            "reads differently. Set model_name to the one that was trained."
        )
    logger.warning(
        "No model_name was given. From config.json, the checkpoint is read as MaxText reads %s. "
        "If it was trained under another kind of name, set model_name.",
        name,
    )
    return name


def maxtext_form(config: ModelConfig, model_name: str, settings: Mapping[str, Any]) -> ModelConfig:
    """The model that MaxText runs under this name. `settings` are MaxText's architecture keys."""
    check_name(config, model_name)
    layers = {layer: _layer(config, layer, model_name, settings) for layer in set(config.layers)}
    return replace(
        config,
        vocab=_vocab(config, settings),
        layers=tuple(layers[layer] for layer in config.layers),
        convention="maxtext",
    )


def _vocab(config: ModelConfig, settings: Mapping[str, Any]) -> VocabConfig:
    vocab = replace(config.vocab, norm=replace(config.vocab.norm, offset=0.0), embedding_scale=1.0)
    if not vocab.tied:
        return replace(vocab, soft_cap=None)
    normalize = settings.get(
        "normalize_embedding_logits", _NORMALIZES_TIED_LOGITS.get(config.family)
    )
    if normalize is None:
        raise ConfigError(
            f"For a {config.family} model with a tied head, the name does not say whether MaxText "
            "divides the logits by sqrt(emb_dim). Set normalize_embedding_logits as the run did: "
            "MaxText's default is true, and weights that came from Hugging Face need false."
        )
    scale = vocab.embed_dim**-0.5 if normalize else 1.0
    return replace(vocab, logits_scale=scale, head_in_bfloat16=True)


def _layer(
    config: ModelConfig, layer: LayerConfig, name: str, settings: Mapping[str, Any]
) -> LayerConfig:
    return replace(
        layer,
        norm=replace(layer.norm, offset=0.0),
        attention=_attention(config, layer, name, settings),
        mlp=replace(layer.mlp, normalize=True) if isinstance(layer.mlp, MoeConfig) else layer.mlp,
    )


def _attention(
    config: ModelConfig, layer: LayerConfig, name: str, settings: Mapping[str, Any]
) -> AttentionConfig:
    attention, rope = layer.attention, layer.attention.rope
    if name.startswith("llama3.1") or str(settings.get("rope_type")).startswith("llama3.1"):
        scaling = LLAMA31_SCALING if settings.get("rope_use_scale", True) else None
        rope = replace(rope, linear_factor=1.0, scaling=scaling, interleaved=True)
    elif isinstance(rope.scaling, Llama3Scaling):
        rope = replace(rope, scaling=None)
    scale = 1.0 if config.family in _FOLDS_QUERY_SCALE else attention.query_scale
    if config.family == "gemma3_text":
        scale = (
            layer.embed_dim // attention.heads if name == "gemma3-27b" else attention.head_dim
        ) ** -0.5
    latent = attention.latent and replace(attention.latent, norm=layer.norm)
    return replace(attention, rope=rope, query_scale=scale, latent=latent)


def departures(theirs: ModelConfig, maxtext: ModelConfig) -> list[str]:
    """How MaxText's maths differs from config.json's, beyond what rescaled weights can absorb."""
    foldable = {
        "offset",
        "query_scale",
        "interleaved",
        "embedding_scale",
        "logits_scale",
        "head_in_bfloat16",
        "stored",
    }
    found: dict[str, None] = {}

    def compare(name: str, a: Any, b: Any) -> None:
        if dataclasses.is_dataclass(a) and type(a) is type(b):
            for field in dataclasses.fields(a):
                if field.name not in foldable:
                    compare(f"{name}.{field.name}", getattr(a, field.name), getattr(b, field.name))
        elif a != b:
            found[f"{name} is {a} in config.json and {b} in MaxText"] = None

    compare("output", theirs.vocab, maxtext.vocab)
    for a, b in dict.fromkeys(zip(theirs.layers, maxtext.layers, strict=True)):
        compare("layer", a, b)
    return list(found)
