"""What MaxText computes from a checkpoint's numbers, which depends on the model's name."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families import family_of, family_of_model_name
from maxtext_vllm.families.common import maxtext_rope
from maxtext_vllm.model.architecture import (
    AttentionConfig,
    LayerConfig,
    ModelConfig,
    MoeConfig,
    Norm,
    VocabConfig,
)

logger = logging.getLogger(__name__)


def check_name(config: ModelConfig, model_name: str) -> None:
    family = family_of_model_name(model_name).model_type
    if family != config.family:
        raise ConfigError(
            f"model_name {model_name!r} is a {family} model, but config.json has model_type "
            f"{config.family!r}. Give the name and the config.json of one model."
        )


def usual_name(config: ModelConfig) -> str:
    """Returns a MaxText name under which the maths is that of config.json."""
    maxtext = family_of(config).maxtext
    return maxtext.name_for(config) or maxtext.default_name


def infer_name(config: ModelConfig) -> str:
    """Returns a MaxText name for a checkpoint that came with none. Raises if that is ambiguous."""
    candidates = family_of(config).maxtext.ambiguous_names(config)
    if candidates:
        raise ConfigError(
            f"This config.json fits both {' and '.join(candidates)}, whose checkpoints MaxText "
            "reads differently. Set model_name to the one that was trained."
        )
    name = usual_name(config)
    logger.info("From config.json, the checkpoint is read as MaxText reads %s.", name)
    return name


def maxtext_form(
    config: ModelConfig, model_name: str, settings: Mapping[str, Any], *, as_published: bool = False
) -> ModelConfig:
    """Returns the model that MaxText runs under this name.

    `settings` are MaxText's architecture keys. `as_published` leaves out what MaxText is known to
    compute differently from the published model.
    """
    check_name(config, model_name)
    if not family_of(config).maxtext.implemented:
        return config
    own_maths = family_of(config).maxtext.own_maths
    layers = {layer: _layer(config, layer, model_name, settings) for layer in set(config.layers)}
    form = replace(
        config,
        vocab=_vocab(config, settings),
        layers=tuple(layers[layer] for layer in config.layers),
        convention="maxtext",
    )
    return own_maths(form, model_name, settings) if own_maths and not as_published else form


def follows_layer_pattern(config: ModelConfig, model_name: str) -> bool:
    """Returns whether the layers with full attention are those that have it in MaxText."""
    period = family_of(config).maxtext.window_period(model_name)
    mixers = (layer.attention for layer in config.layers)
    full = [m.cache_spec().kind == "full" for m in mixers]
    return full == [(i + 1) % period == 0 if period else full[0] for i in range(len(full))]


def _norm(config: ModelConfig, norm: Norm) -> Norm:
    return norm if family_of(config).maxtext.keeps_norm_offset else replace(norm, offset=0.0)


def _vocab(config: ModelConfig, settings: Mapping[str, Any]) -> VocabConfig:
    vocab = replace(config.vocab, norm=_norm(config, config.vocab.norm), embedding_scale=1.0)
    if not vocab.tied:
        return replace(vocab, soft_cap=None)
    by_default = family_of(config).maxtext.normalizes_tied_logits
    normalize = settings.get("normalize_embedding_logits", by_default)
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
    mlp = layer.mlp
    if isinstance(mlp, MoeConfig) and family_of(config).maxtext.normalizes_routing:
        mlp = replace(mlp, normalize=True)
    changed = layer.with_attention(lambda each: _attention(config, layer, each, name, settings))
    return replace(changed, norm=_norm(config, layer.norm), mlp=mlp)


def _attention(
    config: ModelConfig,
    layer: LayerConfig,
    attention: AttentionConfig,
    name: str,
    settings: Mapping[str, Any],
) -> AttentionConfig:
    maxtext = family_of(config).maxtext
    latent_norm = Norm(maxtext.latent_epsilon) if maxtext.latent_epsilon else layer.norm
    rope = attention.rope
    if not maxtext.own_rope:
        rope_type = maxtext.rope_type(name) or settings.get("rope_type")
        rope = maxtext_rope.as_maxtext_runs_it(rope, rope_type, settings)
    return replace(
        attention,
        rope=rope,
        query_scale=maxtext.query_scale(attention, layer.embed_dim, name),
        latent=attention.latent and replace(attention.latent, norm=latent_norm),
    )


def departures(theirs: ModelConfig, maxtext: ModelConfig) -> list[str]:
    """Lists how MaxText's maths differs from config.json's, beyond what rescaled weights absorb."""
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
        elif a != b and not name.endswith("latent.norm.epsilon"):
            found[f"{name} is {a} in config.json and {b} in MaxText"] = None

    compare("output", theirs.vocab, maxtext.vocab)
    for a, b in dict.fromkeys(zip(theirs.layers, maxtext.layers, strict=True)):
        compare("layer", a, b)
    return list(found)
