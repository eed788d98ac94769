"""Applies `--hf-overrides` and `vllm_hf_overrides` to config.json, as if it had been edited.

vLLM sets them on transformers' finished config. By then an older field has been turned into a newer
one, as `rope_theta` is into `rope_parameters`, and setting it changes nothing.
"""

import copy
from collections.abc import Mapping
from typing import Any

_ROPE = ("rope_parameters", "rope_scaling")
_THETAS = {"rope_theta": "full_attention", "rope_local_base_freq": "sliding_attention"}
_DECIDE_LAYER_TYPES = {"max_window_layers", "sliding_window_pattern", "use_sliding_window"}
_OF_THE_WHOLE = {
    "architectures",
    "model_type",
    "quantization_config",
    "text_config",
    "tie_word_embeddings",
}


def overridden(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `values` with the overrides. In a multimodal model they apply to its text model.

    They do so whether or not they are nested under `text_config`.
    """
    result = copy.deepcopy(dict(values))
    if not overrides:
        return result
    text = result.get("text_config") or result
    changes = {key: value for key, value in overrides.items() if key not in _OF_THE_WHOLE}
    result |= {key: overrides[key] for key in overrides.keys() & _OF_THE_WHOLE - {"text_config"}}
    changes |= overrides.get("text_config") or {}
    for key in _ROPE:
        if key in changes:
            _replace_rope(text, changes.pop(key) or {})
    for key, layer_type in _THETAS.items():
        if key in changes:
            _set_theta(text, layer_type, changes[key])
    if "layer_types" not in changes and text.get("layer_types"):
        if any(changes[key] != text.get(key) for key in _DECIDE_LAYER_TYPES & changes.keys()):
            del text["layer_types"]
        elif type(count := changes.get("num_hidden_layers")) is int:
            text["layer_types"] = text["layer_types"][:count]
    text |= changes
    return result


def _by_layer_type(rope: Mapping[str, Any]) -> bool:
    return any(isinstance(value, dict) for value in rope.values())


def _replace_rope(text: dict[str, Any], new: Mapping[str, Any]) -> None:
    """Replaces the RoPE settings. The file's `rope_theta` stays, unless the override has one."""

    def replaced(old: Any, section: Mapping[str, Any]) -> dict[str, Any]:
        return {key: old[key] for key in ["rope_theta"] if key in (old or {})} | dict(section)

    scaling = text.pop("rope_scaling", None)
    old = text.get("rope_parameters") or {}
    if _by_layer_type(old) or _by_layer_type(new):
        sections = new if _by_layer_type(new) else {"full_attention": new}
        changed = {name: replaced(old.get(name), section) for name, section in sections.items()}
        text["rope_parameters"] = old | changed
    else:
        text["rope_scaling"] = replaced(scaling or old, new)
        text.pop("rope_parameters", None)


def _set_theta(text: dict[str, Any], layer_type: str, theta: Any) -> None:
    for rope in filter(None, map(text.get, _ROPE)):
        if _by_layer_type(rope):
            rope.setdefault(layer_type, {})["rope_theta"] = theta
        elif layer_type == "full_attention":
            rope["rope_theta"] = theta
