"""Completes and checks vLLM's `EngineArgs`, before vLLM reads the model's files."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm import envs

from maxtext_vllm.adapters.vllm.config import (
    engine_flags,
    media_flags,
    model,
    pooling_models,
    speculative_flags,
)
from maxtext_vllm.adapters.vllm.config.settings import maxtext_settings
from maxtext_vllm.adapters.vllm.config.stubs import ARCHITECTURE
from maxtext_vllm.adapters.vllm.environment import TPU_WORKER, uses_tpu_inference
from maxtext_vllm.adapters.vllm.log import share_log
from maxtext_vllm.compat.vllm import hooks
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families import family_of_config_json, hub_name, read_config
from maxtext_vllm.families.common.quantization import MODELOPT_NAMES, read_scheme
from maxtext_vllm.utils import host
from maxtext_vllm.weights.hf_overrides import overridden
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.maxtext.orbax_folders import (
    folder_with_config,
    is_checkpoint_folder,
    recorded_model,
)
from maxtext_vllm.weights.tokenizer import has_tokenizer

logger = logging.getLogger(__name__)


# vLLM names its kernels for a checkpoint's method in these ways too.
_OTHER_NAMES = {
    "gptq": ("gptq_marlin", "auto_gptq", "moe_wna16", "auto-round", "inc"),
    "awq": ("awq_marlin", "auto_awq", "moe_wna16", "auto-round", "inc"),
    "mxfp4": ("gpt_oss_mxfp4",),
    "modelopt": MODELOPT_NAMES,
}


def prepare_arguments(arguments: Any, for_llm: bool) -> None:
    """Completes and checks `EngineArgs` in place. `for_llm` says they are a blocking `LLM`'s."""
    share_log()
    settings = maxtext_settings(arguments.additional_config)
    speculative_flags.resolve_speculator(arguments)
    if is_checkpoint_folder(ModelFiles(arguments.model).folder):
        _find_description(arguments, settings)
    ours = not host.on_tpu() or _claim_on_tpu(arguments)
    hooks.set_active(ours)
    if not ours:
        return
    _apply_settings(arguments, settings)
    if for_llm and host.on_tpu() and not uses_tpu_inference():
        _refuse_idle_replicas(arguments.data_parallel_size)
    _take_quantization(arguments, settings)
    engine_flags.check_arguments(arguments)
    speculative_flags.complete_arguments(arguments)
    # vLLM's default of 0 would let a prefix of a model with windows hit in only a few places.
    arguments.prefix_cache_retention_interval = arguments.prefix_cache_retention_interval or None
    architecture = None
    values: dict[str, Any] = {}
    if "://" not in arguments.model and not callable(arguments.hf_overrides):
        values = _config_values(arguments)
        family_of_config_json(values)  # vLLM's own error would not name us.
        architecture = pooling_models.reward_architecture(values)
        if name := architecture or pooling_models.bare_architecture(values):
            model.claim(name)
    pooling_models.complete_arguments(arguments, architecture)
    media_flags.complete_arguments(arguments, values, settings)


def _refuse_idle_replicas(replicas: int) -> None:
    """Raises if an `LLM` on a TPU asks for replicas that it would not use.

    vLLM refuses them on every other device. With VLLM_DP_SIZE they are the user's processes.
    """
    if replicas > envs.VLLM_DP_SIZE:
        raise ConfigError(
            f"LLM(data_parallel_size={replicas}) would use only one of its replicas. Use `vllm "
            "serve --data-parallel-size`, or data_parallelism in the sharding_strategy."
        )


def _find_description(arguments: Any, settings: Config) -> None:
    """Finds a config.json and a tokenizer for an Orbax checkpoint, which holds neither."""
    described = folder_with_config(Path(arguments.model).expanduser())
    source = (
        arguments.hf_config_path
        or described
        or arguments.tokenizer
        or hub_name(settings.model_name)
        or recorded_model(Path(arguments.model).expanduser())
    )
    if not source:
        raise ConfigError(
            f"{arguments.model} is a MaxText checkpoint, which does not say which model it is. Add "
            "--hf-config-path MODEL (in Python, hf_config_path=MODEL), where MODEL is the Hugging "
            "Face name or folder of the model that was trained."
        )
    arguments.hf_config_path = source
    if arguments.tokenizer or arguments.skip_tokenizer_init:
        return
    for candidate in filter(None, (described, source)):
        if has_tokenizer(ModelFiles(candidate, arguments.revision, arguments.hf_token)):
            arguments.tokenizer = candidate
            return
    raise ConfigError(
        f"{source} has no tokenizer. Add --tokenizer MODEL (in Python, tokenizer=MODEL), where "
        "MODEL is the Hugging Face name or folder of the one that the run used."
    )


def _claim_on_tpu(arguments: Any) -> bool:
    """Returns whether our model serves. One that we lack is left to tpu-inference's own."""
    model.release_all()
    overrides = arguments.hf_overrides or {}
    asked_for = (
        "maxtext_config" in (arguments.additional_config or {})
        or is_checkpoint_folder(ModelFiles(arguments.model).folder)
        or (isinstance(overrides, Mapping) and overrides.get("architectures") == [ARCHITECTURE])
    )
    values: dict[str, Any] = {}
    try:
        if not (asked_for and callable(overrides)):
            values = _config_values(arguments)
            read_config(values)
    except ConfigError as error:
        if asked_for:
            raise
        logger.warning(
            "tpu-inference's own model serves %s, with none of maxtext-vllm's checks. %s.",
            arguments.model,
            str(error).partition(". ")[0].rstrip("."),
        )
        _share_no_windowed_pages(arguments, values.get("text_config") or values)
        return False
    if not uses_tpu_inference():
        model.claim_all()
        return True
    if values:
        _check_tpu_inference_runs(values)
    # That runner finds a model by its architecture's name, and has its own for most of them.
    if callable(overrides):
        arguments.hf_overrides = _ThenOurName(overrides)
    else:
        arguments.hf_overrides = {**overrides, "architectures": [ARCHITECTURE]}
    return True


def _share_no_windowed_pages(arguments: Any, text: Mapping[str, Any]) -> None:
    """Turns prefix caching off for a model of tpu-inference's that has a sliding window.

    Its kernel leaves the pages behind a window unwritten, and a prefix hit would read them.
    """
    if not text.get("sliding_window") or text.get("use_sliding_window") is False:
        return
    if arguments.enable_prefix_caching:
        raise ConfigError(
            "With a sliding window, tpu-inference's own model would read cached pages that it "
            "never wrote. Drop --enable-prefix-caching."
        )
    arguments.enable_prefix_caching = False


def _check_tpu_inference_runs(values: Mapping[str, Any]) -> None:
    """Raises unless tpu-inference's runner can run this model.

    That runner gives our model one cache of one shape for each layer, and asks for logits.
    """
    config = read_config(values)
    shapes = {(each.kv_heads, each.head_dim, each.shared_kv) for each in config.attentions}
    is_sparse = any(each.is_sparse for each in config.attentions)
    if pooling_models.reward_architecture(values):
        kind = "reward"
    elif config.delta_net or config.vocab.layer_inputs or is_sparse or len(shapes) > 1:
        kind = config.family
    else:
        return
    raise ConfigError(
        f"maxtext-vllm runs a {kind} model only in its own worker. Unset {TPU_WORKER}, or for "
        "tpu-inference's own model set VLLM_PLUGINS=register_layers."
    )


class _ThenOurName:
    """Applies the user's `hf_overrides` function, and then sets our architecture's name.

    It is not a closure, since vLLM pickles its config.
    """

    def __init__(self, override: Any) -> None:
        self._override = override

    def __call__(self, config: Any) -> Any:
        config = self._override(config)
        config.architectures = [ARCHITECTURE]
        return config


def _config_values(arguments: Any) -> dict[str, Any]:
    source = arguments.hf_config_path or arguments.model
    values = ModelFiles(source, arguments.revision, arguments.hf_token).config()
    overrides = arguments.hf_overrides
    return overridden(values, overrides) if isinstance(overrides, Mapping) else values


def _apply_settings(arguments: Any, settings: Config) -> None:
    """Sets each of vLLM's flags that `maxtext_config` also has, and raises if they differ."""
    for name, value in settings.vllm_arguments().items():
        given = getattr(arguments, name)
        if given not in (None, value):
            raise ConfigError(
                f"--{name.replace('_', '-')} is {given}, and maxtext_config sets it to {value}. "
                "Drop one of them."
            )
        setattr(arguments, name, value)


def _take_quantization(arguments: Any, settings: Config) -> None:
    """Moves two flags into `maxtext_config`: vLLM would set up kernels of its own for them."""
    taken: dict[str, Any] = {}
    if asked := arguments.quantization:
        scheme = read_scheme(_config_values(arguments))
        names_checkpoint = scheme and asked in (scheme.method, *_OTHER_NAMES.get(scheme.method, ()))
        if asked in ("fp8", "int8") and not (
            names_checkpoint and _reads_files(arguments, settings)
        ):
            taken["quantization"] = asked
        elif not names_checkpoint:
            stored = f"is {scheme.method}" if scheme else "is not quantized"
            raise ConfigError(
                f"--quantization is {asked}, and the checkpoint {stored}. Drop the flag, or give "
                "fp8 or int8 to quantize weights as they are loaded."
            )
        arguments.quantization = None
    if arguments.kv_cache_dtype in ("fp8", "fp8_e4m3"):
        taken |= {"quantize_kvcache": True, "kv_quant_dtype": "fp8"}
        arguments.kv_cache_dtype = "auto"
    if not taken:
        return
    additional = arguments.additional_config or {}
    given = additional.get("maxtext_config") or {}
    for name, value in taken.items():
        if given.get(name) not in (None, "", value):
            raise ConfigError(
                f"A flag sets {name} to {value}, and maxtext_config sets it to {given[name]}. "
                "Drop one of them."
            )
    arguments.additional_config = {**additional, "maxtext_config": {**given, **taken}}


def _reads_files(arguments: Any, settings: Config) -> bool:
    """Returns whether the weights come from the files that config.json describes."""
    elsewhere = settings.load_parameters_path or is_checkpoint_folder(
        ModelFiles(arguments.model).folder
    )
    return arguments.load_format != "dummy" and not elsewhere
