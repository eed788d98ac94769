"""What MaxText's `rope_type` means. A run of any family may set it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families.common.family import Family
from maxtext_vllm.families.common.rope import rope_values
from maxtext_vllm.model.architecture import Llama3Scaling, Rope

LLAMA31_ROPE_TYPE = "llama3.1"
LLAMA31_SCALING = Llama3Scaling(8.0, 1.0, 4.0, 8192)


def has_fixed_scaling(rope_type: str | None) -> bool:
    """Returns whether this is the type that MaxText scales by constants, if `rope_use_scale`.

    For that type it also pairs adjacent columns.
    """
    return str(rope_type).startswith(LLAMA31_ROPE_TYPE)


def as_maxtext_runs_it(rope: Rope, rope_type: str | None, settings: Mapping[str, Any]) -> Rope:
    if has_fixed_scaling(rope_type):
        scaling = LLAMA31_SCALING if settings.get("rope_use_scale", True) else None
        return dataclasses.replace(rope, linear_factor=1.0, scaling=scaling, interleaved=True)
    if isinstance(rope.scaling, Llama3Scaling):
        return dataclasses.replace(rope, scaling=None)
    return rope


def rope_parameters(family: Family, model_name: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns config.json's `rope_parameters` for a run with these settings."""
    rope = {"rope_type": "default", "rope_theta": float(settings["rope_max_timescale"])}
    rope_type = family.maxtext.rope_type(model_name) or settings.get("rope_type")
    if has_fixed_scaling(rope_type) and settings.get("rope_use_scale", True):
        return rope_values(Rope(float(settings["rope_max_timescale"]), scaling=LLAMA31_SCALING))
    if rope_type == "yarn":
        return rope | _yarn_parameters(family, settings)
    if settings.get("rope_linear_scaling_factor", 1) != 1:
        return rope | {"rope_type": "linear", "factor": settings["rope_linear_scaling_factor"]}
    return rope


def _yarn_parameters(family: Family, settings: Mapping[str, Any]) -> dict[str, Any]:
    if family.maxtext.yarn_fields is None:
        raise ConfigError(
            f"MaxText's YaRN is not implemented for a {family.model_type} checkpoint."
        )
    return {
        "rope_type": "yarn",
        "factor": float(settings.get("rope_factor", 40)),
        "original_max_position_embeddings": settings["original_max_position_embeddings"],
        "beta_fast": float(settings["beta_fast"]),
        "beta_slow": float(settings["beta_slow"]),
        "truncate": settings.get("rope_truncate", True),
        **family.maxtext.yarn_fields,
    }
