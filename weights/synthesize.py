"""A config.json for a model that was pretrained in MaxText.

Sizes come from the checkpoint. What shapes cannot show comes from the run's settings, over what
MaxText 0.2.7 sets for the model's name.
"""

import re
from collections.abc import Mapping
from typing import Any

from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families import FAMILIES
from maxtext_vllm.weights import conventions
from maxtext_vllm.weights.describe import Description
from maxtext_vllm.weights.overrides import DECODER_BLOCKS

_THETA, _EPSILON, _CHOSEN = (
    "rope_max_timescale",
    "normalization_layer_epsilon",
    "num_experts_per_tok",
)
_BASE = {
    _THETA: 1e4,
    _EPSILON: 1e-5,
    "beta_fast": 32,
    "beta_slow": 1,
    "original_max_position_embeddings": 4096,
}

# Every pattern that a name matches applies, in this order.
_PRESETS: dict[str, dict[str, Any]] = {
    r"llama3": {_THETA: 5e5},
    r"mistral|mixtral|qwen|gemma3": {_THETA: 1e6},
    r"qwen|gemma|deepseek": {_EPSILON: 1e-6},
    r"mixtral": {_CHOSEN: 2},
    r"qwen3-.*-a\d|deepseek": {_CHOSEN: 8},
    r"qwen3-(4b-thinking-2507|235b)": {_THETA: 5e6},
    r"qwen3-(30b-a3b$|480b)": {_THETA: 1e7},
    r"gemma2": {
        "sliding_window_size": 4096,
        "attn_logits_soft_cap": 50.0,
        "final_logits_soft_cap": 30.0,
    },
    r"gemma3": {
        "sliding_window_size": 1024,
        "local_rope_max_timescale": 1e4,
        "rope_linear_scaling_factor": 8.0,
    },
    r"gpt-oss": {
        _THETA: 15e4,
        _CHOSEN: 4,
        "sliding_window_size": 128,
        "mlp_activations_limit": 7.0,
        "rope_type": "yarn",
        "rope_factor": 32,
        "rope_truncate": False,
    },
    r"deepseek": {"rope_type": "yarn", "rope_factor": 40, "routed_scaling_factor": 2.5},
    r"deepseek3-671b-(batchsplit|lineage)": {"n_routing_groups": 8, "topk_routing_group": 4},
}

# MaxText's key, and config.json's. Zero and -1 are MaxText's ways to turn a feature off.
_RENAMED = {
    _EPSILON: "rms_norm_eps",
    _CHOSEN: "num_experts_per_tok",
    "sliding_window_size": "sliding_window",
    "attn_logits_soft_cap": "attn_logit_softcapping",
    "final_logits_soft_cap": "final_logit_softcapping",
    "mlp_activations_limit": "swiglu_limit",
    "routed_scaling_factor": "routed_scaling_factor",
    "n_routing_groups": "n_group",
    "topk_routing_group": "topk_group",
}


def synthesize(found: Description, settings: Config) -> dict[str, Any]:
    name, given = settings.model_name or "", settings.architecture
    if not name and "decoder_block" not in given:
        raise ConfigError(
            "Shapes do not show RoPE's base or the norms' epsilon. Give the run's model_name=..., "
            "or its YAML file, and any key that the run overrode."
        )
    blocks = {block: family for family, block in DECODER_BLOCKS.items()}
    family = (
        conventions.family_of(name)
        if name
        else blocks.get(given["decoder_block"], given["decoder_block"])
    )
    if family != found.family and (family, found.family) != ("mistral", "llama"):
        raise ConfigError(
            f"The settings are for a {family} model, but the checkpoint is {found.family}."
        )
    keys = dict(_BASE)
    for pattern, preset in _PRESETS.items():
        keys |= preset if re.match(pattern, name) else {}
    keys |= given
    values = {
        "architectures": [FAMILIES[family].architecture],
        "model_type": family,
        **found.sizes,
        "max_position_embeddings": keys.get(
            "max_position_embeddings", settings.max_target_length or 8192
        ),
        "rope_parameters": _rope(family, name, keys),
        **_particulars(family, name, found.sizes, keys),
    }
    values |= {theirs: keys[ours] for ours, theirs in _RENAMED.items() if keys.get(ours, 0) > 0}
    if "num_experts_per_tok" not in values and any(key.endswith("_experts") for key in found.sizes):
        raise ConfigError(f"Shapes do not show how many experts a token uses. Give {_CHOSEN}=...")
    return values


def _rope(family: str, name: str, keys: Mapping[str, Any]) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": float(keys[_THETA])}
    kind = "llama3.1" if name.startswith("llama3.1") else keys.get("rope_type", "default")
    if kind.startswith("llama3.1") and keys.get("rope_use_scale", True):
        scaling = conventions.LLAMA31_SCALING
        rope |= {
            "rope_type": "llama3",
            "factor": scaling.factor,
            "low_freq_factor": scaling.low_freq_factor,
            "high_freq_factor": scaling.high_freq_factor,
            "original_max_position_embeddings": scaling.original_length,
        }
    elif kind == "yarn":
        if family not in ("gpt_oss", "deepseek_v3"):
            raise ConfigError(f"MaxText's YaRN is not implemented for a {family} checkpoint.")
        rope |= {
            "rope_type": "yarn",
            "factor": float(keys.get("rope_factor", 40)),
            "original_max_position_embeddings": keys["original_max_position_embeddings"],
            "beta_fast": float(keys["beta_fast"]),
            "beta_slow": float(keys["beta_slow"]),
            "truncate": keys.get("rope_truncate", True),
            **({"mscale": 1.0, "mscale_all_dim": 1.0} if family == "deepseek_v3" else {}),
        }
    elif keys.get("rope_linear_scaling_factor", 1) != 1:
        rope |= {"rope_type": "linear", "factor": keys["rope_linear_scaling_factor"]}
    if family != "gemma3_text":
        return rope
    local = keys.get("local_rope_max_timescale", -1)
    sliding = {"rope_type": "default", "rope_theta": local if local > 0 else rope["rope_theta"]}
    return {"full_attention": rope, "sliding_attention": sliding}


def _particulars(
    family: str, name: str, sizes: Mapping[str, Any], keys: Mapping[str, Any]
) -> dict[str, Any]:
    """Where transformers' default for the family is not MaxText's."""
    match family:
        case "gemma2" | "gemma3_text":
            by_width = name == "gemma3-27b"
            scalar = (
                sizes["hidden_size"] // sizes["num_attention_heads"]
                if by_width
                else sizes["head_dim"]
            )
            off = dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"))
            return {"query_pre_attn_scalar": scalar, **off}
        case "deepseek_v3":
            return {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0}
        case "qwen3_moe":
            return {"norm_topk_prob": True}
        case "mistral":
            return {"sliding_window": None}
    return {}
