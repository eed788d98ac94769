"""How a multimodal model's config.json holds that of its decoder."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from maxtext_vllm.families.common.fields import Fields

_ROPES = "rope_parameters", "rope_scaling"
_OF_IMAGES = "mrope_section", "mrope_interleaved", "interleaved"


@dataclasses.dataclass(frozen=True)
class Wrapper:
    model_type: str
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """transformers' defaults for this decoder, where they are not the family's."""
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """What this decoder does, whatever its fields say."""
    within: str | None = None
    """The field under which `text_config` lies, if it is not at the top."""
    sectioned_rope: bool = False
    """Whether RoPE has sections that the family has not. For text they share one position."""
    required: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The only values of some fields that are implemented."""

    def text_config(self, values: Mapping[str, Any]) -> dict[str, Any]:
        outer = Fields(values).mapping(self.within) if self.within else values
        head = {key: outer[key] for key in ["tie_word_embeddings"] if key in outer}
        text = {**self.defaults, **Fields(outer).mapping("text_config"), **head, **self.fixed}
        for name, value in self.required.items():
            Fields(text, prefix="text_config.").only(name, value)
        return for_text(text) if self.sectioned_rope else text


def for_text(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a config without its RoPE's sections, which share one position in text."""
    text = dict(values)
    for name in _ROPES:
        if rope := Fields(values).mapping(name):
            kept = {key: value for key, value in rope.items() if key not in _OF_IMAGES}
            text[name] = {key: "default" if v == "mrope" else v for key, v in kept.items()}
    return text
