"""What a rollout has to know about its actor, and whether the user's settings agree with it."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families import family_of_model_name
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.model.transformer import Transformer, default_dtype
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.load import config_values, configured_end_tokens
from maxtext_vllm.weights.maxtext.overrides import check_overrides, checked_config
from maxtext_vllm.weights.trainer import tunix_models


class Description(NamedTuple):
    model: ModelConfig
    dtype: jnp.dtype
    end_tokens: tuple[int, ...]
    settings: Config


def describe(actor: nnx.Module, config: Config | None, about: Config, mesh: Mesh) -> Description:
    """Returns the actor's model config, dtype, end tokens and settings.

    `about` holds the name and the architecture keys that were given among vLLM's arguments.
    """
    settings = config or Config()
    architecture = settings.architecture | about.architecture
    settings = settings.model_copy(
        update={"model_name": about.model_name, "architecture": architecture}
    )
    base = getattr(actor, "base", actor)
    if isinstance(base, Transformer):
        _check(base.config, about)
        return Description(base.config, base.dtype, tuple(base.end_tokens), settings)
    if theirs := tunix_models.described(actor):
        model, dtype = theirs
        _check(model, about)
        return Description(model, dtype, (), settings)  # Only the tokenizer knows its end token.
    if config is None:
        raise ConfigError(
            f"A {type(base).__name__} is not from load_model, nor one of Tunix's own models "
            "that docs/rl.md lists. For MaxText's own model, pass "
            "config=initialize(hf_model_name=..., model_name=...)."
        )
    files = ModelFiles(settings.source, token=settings.token)
    model = checked_config(config_values(files, settings), settings)
    ends = configured_end_tokens(files, settings)
    dtype = jnp.dtype(settings.dtype or default_dtype(mesh.devices.flat[0]))
    return Description(model, dtype, tuple(ends), settings)


def _check(model: ModelConfig, about: Config) -> None:
    if about.model_name:
        family = family_of_model_name(about.model_name).model_type
        if family != model.family:
            raise ConfigError(
                f"model_name {about.model_name!r} is a {family} model, but the actor is a "
                f"{model.family} model. Give the actor's name, or none."
            )
    check_overrides(model, about.architecture)


def check_replay(actor: nnx.Module, model: ModelConfig) -> None:
    if model.moe is None:
        raise ConfigError("return_routed_experts is set, but the actor has no experts. Unset it.")
    if tunix_models.described(actor):
        raise ConfigError(
            "return_routed_experts would have no effect: Tunix's own models cannot replay experts. "
            "Unset it, or use TunixMaxTextAdapter(load_model(...)) as the actor."
        )
