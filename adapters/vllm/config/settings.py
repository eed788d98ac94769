"""`additional_config`, as MaxText's users pass it."""

from collections.abc import Mapping
from typing import Any

from vllm.config import VllmConfig

from maxtext_vllm.config import Config, make_config
from maxtext_vllm.config.schema import LORA_SETTINGS, VLLM_ARGUMENTS
from maxtext_vllm.errors import ConfigError, suggest

_SECTIONS = ("maxtext_config", "sharding")
# The platform's notes to the engines.
REPLICAS = "_replicas"
STOPS_AT_ONCE = "_stops_at_once"

# What the engine takes from `maxtext_config`. Our other settings have a flag or a request field.
ENGINE_SETTINGS = {
    "architecture",
    "dtype",
    "enable_dp_attention",
    "kv_quant_dtype",
    "load_parameters_path",
    "model_name",
    "quantization",
    "quantize_activations",
    "quantize_kvcache",
    "use_multimodal",
    "weight_dtype",
    *LORA_SETTINGS,
    *VLLM_ARGUMENTS,
}
# A trainer's or MaxEngine's, which MaxText's users leave in. They cannot matter to vLLM.
_HARMLESS = {
    "add_bos",
    "per_device_batch_size",
    "prefill_chunk_size",
    "return_log_prob",
    "use_chunked_prefill",
}
_ELSEWHERE = {
    "hbm_utilization_vllm": "--gpu-memory-utilization",
    "hf_access_token": "--hf-token",
    "hf_config_path": "--hf-config-path",
    "hf_model_name": "the model argument",
    "load_format": "--load-format",
    "profiler": "jax.profiler, or maxtext-vllm decode",
    "stop_strings": "stop in each request",
    "tokenizer_path": "--tokenizer",
    "vllm_additional_config": "--additional-config",
    "vllm_hf_overrides": "--hf-overrides",
}


def section(values: Any, name: str, known: tuple[str, ...]) -> Mapping[str, Any]:
    if not isinstance(values, Mapping):
        raise ConfigError(f"{name} must be a JSON object.")
    if unknown := values.keys() - set(known):
        key = min(unknown)
        raise ConfigError(
            f"{name} has an unknown key {key!r}.{suggest(key, known)} It takes {known}."
        )
    return values


def additional(vllm_config: VllmConfig) -> Mapping[str, Any]:
    values = vllm_config.additional_config
    if isinstance(values, Mapping):
        values = {key: values[key] for key in values if key not in (REPLICAS, STOPS_AT_ONCE)}
    return section(values, "additional_config", _SECTIONS)


def maxtext_settings(additional_config: Any) -> Config:
    keys = additional_config.get("maxtext_config") if isinstance(additional_config, Mapping) else {}
    return make_config(keys or {})


def engine_settings(vllm_config: VllmConfig) -> Config:
    settings = maxtext_settings(additional(vllm_config))
    given = settings.model_dump(exclude_defaults=True)
    if unused := given.keys() - ENGINE_SETTINGS - _HARMLESS:
        name = min(unused)
        raise ConfigError(
            f"{name} in maxtext_config would have no effect on a vLLM engine. "
            f"Use {_ELSEWHERE.get(name, 'the matching vLLM flag or request field')}."
        )
    if vllm_config.load_config.load_format == "dummy":
        return settings.model_copy(update={"load_format": "dummy"})
    return settings
