"""PEFT's adapter_config.json. Its own reader, and vLLM's, would import torch into MaxEngine."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import pydantic

from maxtext_vllm.errors import ConfigError
from maxtext_vllm.weights.hub import ModelFiles, read_json

CONFIG = "adapter_config.json"

# These matter only in training, or only beside a field that is refused.
_HARMLESS = frozenset(
    """
    astra_config auto_mapping base_model_name_or_path corda_config ensure_weight_tying eva_config
    fan_in_fan_out inference_mode layers_pattern loftq_config lora_dropout lora_ga_config
    megatron_config megatron_core peft_version qalora_group_size revision runtime_config task_type
    """.split()
)
# The others take the adapter's first value out of the base's weights.
_PLAIN_STARTS = "eva", "gaussian", "lora_ga", "mica", "nora", "orthogonal"
_MERGE = "Merge it with PEFT's merge_and_unload, and serve the result"


class PeftConfig(pydantic.BaseModel, frozen=True, allow_inf_nan=False):
    peft_type: Literal["LORA"] = "LORA"
    r: pydantic.PositiveInt
    lora_alpha: float
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: dict[re.Pattern[str], pydantic.PositiveInt] | None = None
    alpha_pattern: dict[re.Pattern[str], float] | None = None
    target_modules: list[str] | str | None = None
    target_parameters: list[str] | None = None
    modules_to_save: list[str] | None = None
    exclude_modules: Any = None
    layers_to_transform: Any = None
    bias: Literal["none", "all", "lora_only"] = "none"
    init_lora_weights: bool | str = True

    @classmethod
    def read(cls, files: ModelFiles) -> "PeftConfig":
        if (path := files.find(CONFIG)) is None:
            raise ConfigError(f"{files} has no {CONFIG}. Name a folder that PEFT saved.")
        values = read_json(path)
        try:
            config = cls.model_validate(values)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            raise ConfigError(
                f"{fault['loc'][0]} in {path}: {fault['msg']}. Only LoRA is read. {_MERGE}."
            ) from None
        others = values.keys() - cls.model_fields.keys() - _HARMLESS
        refused = sorted(name for name in others if values[name])
        start = config.init_lora_weights
        if isinstance(start, str) and start.lower() not in _PLAIN_STARTS:
            refused.append(f"init_lora_weights={start}")
        if refused:
            raise ConfigError(f"{path} has {refused[0]}, which is not implemented. {_MERGE}.")
        return config

    def rank(self, module: str) -> int:
        return _for_module(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        alpha = _for_module(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def key_of(self, module: str) -> str:
        """Returns the name that a module's rank and alpha go by, which may be its weight's."""
        weight = f"{module}.weight"
        return weight if _ends_with(weight, self.target_parameters or ()) else module

    def surely_targets(self, module: str) -> bool:
        narrowed = self.exclude_modules or self.layers_to_transform is not None
        if narrowed or not isinstance(self.target_modules, list):
            return False
        return _ends_with(module, self.target_modules) and not self.copies(f"{module}.weight")

    def copies(self, tensor: str) -> bool:
        """Returns whether a tensor lies in one of `modules_to_save`."""
        return any(f".{name}." in f".{tensor}" for name in self.modules_to_save or ())


def _ends_with(name: str, endings: Iterable[str]) -> bool:
    return f".{name}".endswith(tuple(f".{ending}" for ending in endings))


def _for_module[T](patterns: Mapping[re.Pattern[str], T] | None, module: str, default: T) -> T:
    """Returns the value of the first pattern that matches the name's last parts, or `default`."""
    for pattern, value in (patterns or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern.pattern})", module):
            return value
    return default
