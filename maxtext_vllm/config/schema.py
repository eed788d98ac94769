"""Every setting, its type and its default."""

import json
import os
import types
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import ml_dtypes  # noqa: F401  Teaches NumPy the name bfloat16.
import numpy as np
import pydantic
import yaml
from pydantic import BeforeValidator, Field

from maxtext_vllm.config.maxtext_keys import (
    ARCHITECTURE,
    FAMILY_DEFAULTS,
    FIXED,
    READ_BY_PROGRAMS,
    SECTIONS,
    inert,
)
from maxtext_vllm.errors import ConfigError, suggest
from maxtext_vllm.families import hub_name


def _unset(value: Any) -> Any:
    """Returns None for an unset value, which MaxText writes as an empty string, or as none."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    return None if isinstance(value, str) and value.lower() in ("", "none", "null") else value


def _dtype_name(value: Any) -> Any:
    if value is None or isinstance(value, str):
        return None if value == "auto" else _unset(value)
    return np.dtype(value).name


def _mapping(value: Any) -> Any:
    """Parses a mapping that is given as a string of JSON or YAML, as MaxText allows."""
    try:
        return yaml.safe_load(value) or {} if isinstance(value, str) else value
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from None


def _strings(value: Any) -> Any:
    return _unset(value) and [value] if isinstance(value, str) else value


type Text = Annotated[str | None, BeforeValidator(_unset)]
type Dtype = Annotated[
    Literal["float32", "bfloat16", "float16"] | None, BeforeValidator(_dtype_name)
]
type Count = Annotated[int, Field(ge=1, lt=2**31)]
type OptionalCount = Annotated[Count | None, BeforeValidator(_unset)]
type Keys = Annotated[dict[str, Any], BeforeValidator(_mapping)]
type MeshSize = Annotated[int, Field(ge=-1)]

STORAGE_SETTINGS = frozenset(
    {"quantization", "quantize_activations", "quantize_kvcache", "kv_quant_dtype", "weight_dtype"}
)
LORA_SETTINGS = frozenset(
    {
        "enable_lora",
        "hf_lora_adapter_path",
        "lora_alpha",
        "lora_base_format",
        "lora_rank",
        "lora_restore_path",
    }
)
MAXENGINE_LENGTH = 2048
# Settings that are arguments of vLLM, with its names for them.
VLLM_ARGUMENTS = {
    "async_scheduling": "async_scheduling",
    "max_num_batched_tokens": "max_num_batched_tokens",
    "max_num_seqs": "max_num_seqs",
    "max_target_length": "max_model_len",
    "vllm_block_size": "block_size",
}
_ALIASES = {
    "gpu_memory_utilization": "hbm_utilization_vllm",
    "max_prefill_length": "max_prefill_predict_length",
    "vllm_hf_config_path": "hf_config_path",
}


class Config(
    pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=()
):
    """Settings under MaxText's names. `initialize` makes one; docs/settings.md explains each."""

    hf_model_name: Text = None
    hf_config_path: Text = None
    hf_access_token: Annotated[pydantic.SecretStr | None, BeforeValidator(_unset)] = None
    tokenizer_path: Text = None
    model_name: Annotated[Text, BeforeValidator(lambda v: None if v == "default" else v)] = None
    load_parameters_path: Text = None
    load_format: Literal["auto", "dummy"] = "auto"
    dtype: Dtype = None
    weight_dtype: Dtype = None
    quantization: Annotated[Literal["int8", "fp8"] | None, BeforeValidator(_unset)] = None
    quantize_activations: Annotated[bool | None, BeforeValidator(_unset)] = None
    quantize_kvcache: bool = False
    kv_quant_dtype: Literal["int8", "fp8"] = "int8"
    architecture: dict[str, Any] = {}
    unused: dict[str, Any] = Field(default={}, exclude=True, repr=False)

    enable_lora: bool = False
    lora_restore_path: Text = None
    hf_lora_adapter_path: Text = None
    lora_alpha: Annotated[float, Field(ge=0)] = 0  # As in MaxText, 0 is unset.
    lora_base_format: Annotated[
        Literal["huggingface", "maxtext"] | None, BeforeValidator(_unset)
    ] = None
    lora_rank: Annotated[int, Field(ge=0)] = 0

    ici_data_parallelism: MeshSize = 1
    ici_tensor_parallelism: MeshSize = 1
    ici_expert_parallelism: MeshSize = 1
    ici_autoregressive_parallelism: MeshSize = 1
    enable_expert_parallel: bool = False
    enable_dp_attention: bool = False
    use_multimodal: bool | None = None
    hbm_utilization_vllm: Annotated[float | None, Field(gt=0, le=1)] = None

    max_num_seqs: OptionalCount = None
    max_num_batched_tokens: OptionalCount = None
    async_scheduling: bool | None = None
    vllm_block_size: OptionalCount = None
    vllm_hf_overrides: Keys = {}
    vllm_additional_config: Keys = Field(default={}, repr=False)  # It may hold a token.

    per_device_batch_size: Annotated[float, Field(gt=0, le=2**16)] = 12
    use_chunked_prefill: bool = False
    prefill_chunk_size: Count = 256
    pagedattn_tokens_per_page: Count | None = None
    pagedattn_num_pages: Count | None = None
    return_log_prob: bool = False
    num_streams: Count | None = None
    initial_prefill_streams: Count | None = None

    use_tunix: bool = False
    engine: Literal["vllm", "maxengine"] = "vllm"
    prompt: str = "I love to"
    system_prompt: str = ""
    use_chat_template: bool = False
    add_bos: bool = True
    stop_strings: Annotated[
        list[Annotated[str, Field(min_length=1)]] | None, BeforeValidator(_strings)
    ] = None
    seed: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    profiler: Text = None
    max_prefill_predict_length: Count | None = None
    max_target_length: Count | None = None
    decode_sampling_temperature: Annotated[float, Field(ge=0)] | None = None
    decode_sampling_nucleus_p: Annotated[float, Field(le=1)] = -1
    decode_sampling_top_k: int = 0
    decode_sampling_strategy: (
        Literal["greedy", "weighted", "nucleus", "topk", "composite"] | None
    ) = None

    def __getattribute__(self, name: str) -> Any:
        """Returns a setting. An unset `max_prefill_predict_length` reads as the most that fits.

        MaxText's programs pad to the prefill length, so they need a number.
        """
        value = super().__getattribute__(name)
        if value is None and name == "max_prefill_predict_length":
            return (self.max_target_length or MAXENGINE_LENGTH) - 1
        return value

    def __getattr__(self, name: str) -> Any:
        """Returns a key that is no setting of ours, since MaxText's programs read such keys."""
        fields = vars(self)
        unused = fields.get("unused", {})
        if name in SECTIONS:
            prefix = f"{name}."
            own = {k.removeprefix(prefix): v for k, v in unused.items() if k.startswith(prefix)}
            lora = {key: "" if fields[key] is None else fields[key] for key in LORA_SETTINGS}
            return types.SimpleNamespace(**FIXED | lora | unused | own)
        for values in (
            fields.get("architecture", {}),
            unused,
            FIXED,
            FAMILY_DEFAULTS,
            READ_BY_PROGRAMS,
        ):
            if name in values:
                return "" if values[name] is None else values[name]
        raise AttributeError(f"{name} is not a setting here, and was not given to initialize.")

    @property
    def prefill_limit(self) -> int | None:
        """Returns `max_prefill_predict_length` if it was given, and otherwise None."""
        limit: int | None = vars(self)["max_prefill_predict_length"]
        return limit

    @property
    def cache_quantization(self) -> Literal["int8", "fp8"] | None:
        return self.kv_quant_dtype if self.quantize_kvcache else None

    def vllm_arguments(self) -> dict[str, Any]:
        given = {theirs: getattr(self, ours) for ours, theirs in VLLM_ARGUMENTS.items()}
        return {name: value for name, value in given.items() if value is not None}

    def vllm_additional(self, maxtext_config: Mapping[str, Any]) -> dict[str, Any]:
        """Returns `vllm_additional_config`, whose own `maxtext_config` wins over the given keys."""
        own = self.vllm_additional_config.get("maxtext_config") or {}
        return self.vllm_additional_config | {"maxtext_config": {**maxtext_config, **own}}

    def require_same_for_vllm(self, names: set[str]) -> None:
        """Raises if `vllm_additional_config` sets one of `names` otherwise than these settings do.

        Where no vLLM runs, that value would be lost.
        """
        nested = make_config(self.vllm_additional({})["maxtext_config"])
        for name, value in nested.model_dump(include=names, exclude_defaults=True).items():
            given = value if name == "architecture" else {name: value}
            if lost := [key for key in given if given[key] != getattr(self, key, None)]:
                raise ConfigError(
                    f"{lost[0]} in vllm_additional_config has no effect outside vLLM. Give it as "
                    "a setting of its own."
                )

    def require_unquantized(self, what: str) -> None:
        if self.quantization or self.quantize_activations or self.quantize_kvcache:
            raise ConfigError(
                f"{what} is never quantized. Give quantization and quantize_kvcache to the server, "
                "the rollout or the engine, which apply them as they load."
            )

    def require_text_only(self, what: str) -> None:
        if self.use_multimodal:
            raise ConfigError(
                f"{what} takes no images. Drop use_multimodal, or use `vllm serve` or a training "
                "command."
            )

    @property
    def token(self) -> str | None:
        return self.hf_access_token.get_secret_value() if self.hf_access_token else None

    @property
    def source(self) -> str:
        """Returns the Hugging Face model's name or folder.

        MaxText's programs name it as the tokenizer, or by MaxText's own name for the model.
        """
        given = self.hf_model_name or self.hf_config_path or self.tokenizer_path
        if source := given or hub_name(self.model_name):
            return source
        raise ConfigError(
            "Set hf_model_name: a Hugging Face model, or a folder with a config.json."
        )


def whole_experts(expert: int, tensor: int) -> tuple[int, int]:
    """Returns the expert and tensor sizes under `enable_expert_parallel`.

    As in vLLM, the tensor devices hold whole experts instead.
    """
    return (tensor, 1) if expert == 1 else (expert, tensor)


def make_config(values: Mapping[str, Any]) -> Config:
    """Sorts MaxText's keys into those we honour, check, refuse, and have no use for."""
    own: dict[str, Any] = {}
    architecture = {}
    unused = {}
    for key, value in flattened(values).items():
        name = _ALIASES.get(key, key)
        if name in ARCHITECTURE:
            architecture[name] = _typed(name, ARCHITECTURE[name], value)
        elif name in Config.model_fields and name not in ("architecture", "unused"):
            if value is not None:
                own[name] = value
        elif name in FIXED:
            _require_default(name, value)
        elif name in inert() or name.partition(".")[0] in inert():
            unused[name] = scalar(value)
        else:
            raise ConfigError(f"Unknown setting {key!r}.{suggest(key, known_keys())}")
    try:
        config = Config(**own, architecture=architecture, unused=unused)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        name = str(fault["loc"][0])
        shown = "" if name in ("hf_access_token", "vllm_additional_config") else f"={own[name]!r}"
        raise ConfigError(f"{name}{shown}: {fault['msg']}.") from None
    _check_adapter(config)
    return config


def _check_adapter(config: Config) -> None:
    if config.lora_restore_path and config.hf_lora_adapter_path:
        raise ConfigError("lora_restore_path and hf_lora_adapter_path are both set. Drop one.")
    if config.enable_lora and not (config.lora_restore_path or config.hf_lora_adapter_path):
        raise ConfigError(
            "enable_lora with no adapter is not implemented. Name one with lora.lora_restore_path "
            "or hf_lora_adapter_path, or train one with `maxtext-vllm train-rl`."
        )


def known_keys() -> list[str]:
    own = Config.model_fields.keys() - {"architecture", "unused"}
    return [*own, *_ALIASES, *ARCHITECTURE, *FIXED, *inert()]


def flattened(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values with each section's keys, nested or dotted, moved to the top.

    A key that would mean another setting there keeps its dot.
    """
    if not isinstance(values, Mapping):
        raise ConfigError(
            f"MaxText's settings must be a mapping of keys, not {type(values).__name__}."
        )
    flat: dict[str, Any] = {}
    for key, value in values.items():
        section, _, rest = str(key).partition(".")
        if key in SECTIONS:
            flat |= flattened({f"{key}.{k}": v for k, v in flattened(value or {}).items()})
        else:
            flat[rest if section in SECTIONS and key not in inert() else str(key)] = value
    return flat


def scalar(value: Any) -> Any:
    """Parses text as JSON where it can, so that `key=false` is not taken for true."""
    try:
        return json.loads(value.lower()) if isinstance(value, str) else value
    except ValueError:
        return value


def _typed(name: str, kind: Any, value: Any) -> Any:
    try:
        return pydantic.TypeAdapter(kind).validate_python(value)
    except pydantic.ValidationError as error:
        raise ConfigError(f"{name}={value!r}: {error.errors()[0]['msg']}.") from None


def _require_default(name: str, value: Any) -> None:
    default = FIXED[name]
    if _unset(value) in (None, [], {}):
        return
    if (
        default is None
        or _typed(name, bool if isinstance(default, bool) else float, value) != default
    ):
        remedy = "Leave it unset" if default is None else f"Only {name}={default} is"
        raise ConfigError(f"{name}={value!r} is not implemented. {remedy}.")
