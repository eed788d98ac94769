"""RoPE's settings, from `rope_parameters` or from `rope_scaling` and `rope_theta`."""

import dataclasses
import functools
import logging
import math
from collections.abc import Mapping
from typing import Any

from maxtext_vllm.families.common.fields import Fields
from maxtext_vllm.model.architecture import Llama3Scaling, LongRopeScaling, Rope, YarnScaling

logger = logging.getLogger(__name__)

FRACTION = "partial_rotary_factor"
_COMMON = {"type", "rope_type", "rope_theta", FRACTION}
ORIGINAL_LENGTH = "original_max_position_embeddings"
_STRETCH = {"factor", ORIGINAL_LENGTH}
_KEYS = {
    "default": _STRETCH,
    "dynamic": _STRETCH,
    "linear": _STRETCH,
    "llama3": _STRETCH | {"low_freq_factor", "high_freq_factor"},
    "yarn": _STRETCH
    | {"beta_fast", "beta_slow", "truncate", "attention_factor", "mscale", "mscale_all_dim"},
}
# transformers passes over any other key. With these, vLLM would compute another model.
_REFUSED = ("alpha", "llama_4_scaling_beta", "max_trained_positions", "mrope_section")


def rope_fields(fields: Fields, values: Mapping[str, Any] | None = None) -> Fields:
    """Returns RoPE's fields. As in transformers, `rope_scaling` wins over `rope_parameters`."""
    name = "rope_scaling" if fields.mapping("rope_scaling") else "rope_parameters"
    if values is None:
        values = fields.mapping(name)
        if (length := fields.get(ORIGINAL_LENGTH)) is not None:  # At the top, it wins.
            values = {**values, ORIGINAL_LENGTH: length}
    defaults = {
        "rope_type": values.get("type", "default"),
        "rope_theta": fields.number("rope_theta", 10_000),
        ORIGINAL_LENGTH: fields.count("max_position_embeddings"),
    }
    return Fields(values, defaults, prefix=f"{name}.")


def ropes_by_layer_type(fields: Fields) -> Fields:
    by_layer_type = Fields(fields.mapping("rope_parameters"), prefix="rope_parameters.")
    if unknown := by_layer_type.values.keys() - {"sliding_attention", "full_attention"}:
        reason = "this family sets RoPE under sliding_attention and full_attention"
        by_layer_type.refuse(min(unknown), reason)
    return by_layer_type


def is_dynamic(fields: Fields) -> bool:
    ropes = [fields.mapping("rope_scaling"), fields.mapping("rope_parameters")]
    ropes += [each for each in ropes[1].values() if isinstance(each, Mapping)]  # By layer type.
    return any(rope.get("rope_type", rope.get("type")) == "dynamic" for rope in ropes)


@functools.cache
def _warn_unread(name: str) -> None:
    logger.warning("config.json's RoPE has %s, which has no effect, as in transformers.", name)


def yarn_amplitude(factor: float, mscale: float = 1.0) -> float:
    return 1.0 + 0.1 * mscale * math.log(max(factor, 1.0))


def read_rope(rope: Fields) -> Rope:
    known = _COMMON | rope.choice("rope_type", _KEYS)
    for name in _REFUSED:
        rope.only(name, None)
    for name in sorted(rope.values.keys() - known):
        _warn_unread(name)
    rope.only(FRACTION, 1.0)
    theta = rope.number("rope_theta")
    kind = rope.get("rope_type")
    if kind in ("default", "dynamic"):  # The latter starts to scale past the model's length.
        return Rope(theta)
    factor = rope.number("factor")
    length = rope.count(ORIGINAL_LENGTH)
    if kind == "linear":
        return Rope(theta, linear_factor=factor)
    if kind == "llama3":
        low = rope.number("low_freq_factor")
        high = rope.number("high_freq_factor")
        if high < low:
            rope.refuse("high_freq_factor", f"it must be at least low_freq_factor, {low}")
        return Rope(theta, scaling=Llama3Scaling(factor, low, high, length))
    amplitude = yarn_amplitude(factor)
    if (own := rope.optional_number("mscale")) and (all_ := rope.optional_number("mscale_all_dim")):
        amplitude = yarn_amplitude(factor, own) / yarn_amplitude(factor, all_)
    yarn = YarnScaling(
        factor,
        length,
        beta_fast=rope.optional_number("beta_fast") or 32.0,
        beta_slow=rope.optional_number("beta_slow") or 1.0,
        truncate=rope.flag("truncate", True),
        amplitude=rope.number("attention_factor", amplitude),
    )
    return Rope(theta, scaling=yarn)


def read_partial_rope(rope: Fields, fraction: float) -> Rope:
    """Reads a RoPE that may turn only some columns: `fraction` of them, unless it has its own."""
    whole = read_rope(rope.without(FRACTION))
    return dataclasses.replace(whole, fraction=rope.number(FRACTION, fraction))


def rope_values(rope: Rope) -> dict[str, Any]:
    """Returns the fields from which `read_rope` would read `rope`."""
    values: dict[str, Any] = {"rope_type": "default", "rope_theta": rope.theta}
    assert not isinstance(rope.scaling, LongRopeScaling), "it holds only one set of factors"
    match scaling := rope.scaling:
        case None if rope.linear_factor == 1:
            return values
        case None:
            return values | {"rope_type": "linear", "factor": rope.linear_factor}
        case Llama3Scaling():
            values["rope_type"] = "llama3"
            values["low_freq_factor"] = scaling.low_freq_factor
            values["high_freq_factor"] = scaling.high_freq_factor
        case YarnScaling():
            values["rope_type"] = "yarn"
            values["beta_fast"] = scaling.beta_fast
            values["beta_slow"] = scaling.beta_slow
            values["truncate"] = scaling.truncate
            values["attention_factor"] = scaling.amplitude
    return values | {"factor": scaling.factor, ORIGINAL_LENGTH: scaling.original_length}


def turning_columns(rope: Rope, columns: int, dim: int) -> Rope:
    """Returns a RoPE that turns just so many of `dim` columns, however their share is rounded."""
    fraction = columns / dim
    return dataclasses.replace(
        rope, fraction=fraction if int(dim * fraction) == columns else math.nextafter(fraction, 2)
    )
