"""A config.json for a model that was pretrained in MaxText.

Sizes come from the checkpoint. What shapes cannot show comes from the run's settings, over what
MaxText 0.2.7 sets for the model's name.
"""

import re
from typing import Any

from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families import FAMILIES, family_of_model_name
from maxtext_vllm.families.common import maxtext_rope
from maxtext_vllm.families.common.family import Family, TrainingRun
from maxtext_vllm.weights.maxtext.describe import Description

_MAXTEXT_DEFAULTS = {
    "rope_max_timescale": 1e4,
    "normalization_layer_epsilon": 1e-5,
    "beta_fast": 32,
    "beta_slow": 1,
    "original_max_position_embeddings": 4096,
}

# MaxText's key, and config.json's. Zero and -1 are MaxText's ways to turn a feature off.
_RENAMED = {
    "normalization_layer_epsilon": "rms_norm_eps",
    "num_experts_per_tok": "num_experts_per_tok",
    "sliding_window_size": "sliding_window",
    "attn_logits_soft_cap": "attn_logit_softcapping",
    "final_logits_soft_cap": "final_logit_softcapping",
    "mlp_activations_limit": "swiglu_limit",
    "routed_scaling_factor": "routed_scaling_factor",
    "n_routing_groups": "n_group",
    "topk_routing_group": "topk_group",
}


def synthesize(found: Description, settings: Config) -> dict[str, Any]:
    if not found.families[0].maxtext.implemented:
        raise ConfigError(
            f"MaxText's settings cannot describe a {found.families[0].model_type} model. Use the "
            "config.json of the Hugging Face model that the checkpoint came from."
        )
    name = settings.model_name or ""
    family = _family(found, settings)
    keys: dict[str, Any] = dict(_MAXTEXT_DEFAULTS)
    for pattern, preset in family.maxtext.presets.items():
        if re.match(pattern, name):
            keys |= preset
    keys |= settings.architecture
    rope = maxtext_rope.rope_parameters(family, name, keys)
    max_positions = keys.get("max_position_embeddings", settings.max_target_length or 8192)
    values = {
        "architectures": [family.architecture],
        "model_type": family.model_type,
        **found.sizes,
        "max_position_embeddings": max_positions,
        "rope_parameters": rope,
        **family.maxtext.config_fields(TrainingRun(name, found.sizes, keys, rope)),
    }
    values |= {theirs: keys[ours] for ours, theirs in _RENAMED.items() if keys.get(ours, 0) > 0}
    if "num_experts_per_tok" not in values and any(key.endswith("_experts") for key in found.sizes):
        raise ConfigError(
            "Shapes do not show how many experts a token uses. Give num_experts_per_tok=..."
        )
    return values


def _family(found: Description, settings: Config) -> Family:
    """Returns the family that the settings name. Raises unless the checkpoint fits it."""
    if settings.model_name:
        model_type = family_of_model_name(settings.model_name).model_type
    elif "decoder_block" in settings.architecture:
        block = settings.architecture["decoder_block"]
        families = (*found.families, *FAMILIES.values())
        users = [family.model_type for family in families if family.maxtext.decoder_block == block]
        model_type = users[0] if users else block
    else:
        raise ConfigError(
            "Shapes do not show RoPE's base or the norms' epsilon. Give the run's model_name=..., "
            "or its YAML file, and any key that the run overrode."
        )
    for family in found.families:
        if family.model_type == model_type:
            return family
    raise ConfigError(
        f"The settings are for a {model_type} model, but the checkpoint is "
        f"{found.families[0].model_type}."
    )
