"""Turns Tunix's `RolloutConfig` into vLLM's arguments."""

from typing import Any

import jax.numpy as jnp
from jax.sharding import Mesh

from maxtext_vllm.config import Config, make_config
from maxtext_vllm.config.schema import STORAGE_SETTINGS
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.sharding import parallelism_of, serving_mesh

_NOT_IMPLEMENTED = (
    "beam_size",
    "partial_rollout",
    "return_logits",
    "rollout_mapping_config",
)
_SERVER_MODE_WAITS = (
    "rollout_vllm_server_mode_submission_threshold",
    "rollout_vllm_server_mode_submission_timeout_s",
)
_FIRST_ROUTED = "routed_experts_prompt_start"
_ARGUMENTS = {
    "additional_config": "rollout_vllm_additional_config",
    "async_scheduling": "rollout_vllm_async_scheduling",
    "gpu_memory_utilization": "rollout_vllm_hbm_utilization",
    "logprobs_mode": "rollout_vllm_logprobs_mode",
    "max_num_batched_tokens": "rollout_vllm_max_num_batched_tokens",
    "max_num_seqs": "rollout_vllm_max_num_seqs",
}
_OF_THE_ENGINE = (
    *_ARGUMENTS.values(),
    *(f"{axis}_parallel_size" for axis in ("data", "expert", "tensor")),
    "data_type",
    "return_routed_experts",
    "rollout_vllm_enable_dp_attention",
    "rollout_vllm_kwargs",
    "rollout_vllm_lora_config",
    "rollout_vllm_server_mode",
)
# vLLM's arguments that could have no effect, each with the value that is used.
_FIXED: dict[str, object] = {
    "enable_return_routed_experts": False,
    "generation_config": "vllm",
    "model": None,
    "override_generation_config": {},
    "seed": None,
    "skip_tokenizer_init": True,
}


def check(rollout_config: Any) -> None:
    for name in _NOT_IMPLEMENTED:
        if getattr(rollout_config, name):
            raise ConfigError(f"MaxTextRollout does not implement {name}. Leave it unset.")
    for name in _SERVER_MODE_WAITS:
        if getattr(rollout_config, name) and rollout_config.rollout_vllm_server_mode:
            raise ConfigError(
                f"MaxTextRollout does not implement {name}: each call joins the next step. Leave "
                "it at 0."
            )
    if "seed" in rollout_config.rollout_vllm_sampling_kwargs:
        raise ConfigError("One seed would make a group's samples equal. Set RolloutConfig.seed.")
    if rollout_config.rollout_vllm_sampling_kwargs.get(_FIRST_ROUTED):
        raise ConfigError(f"With {_FIRST_ROUTED}, experts would go to the wrong tokens. Drop it.")
    for name, used in _FIXED.items():
        if rollout_config.rollout_vllm_kwargs.get(name, used) != used:
            raise ConfigError(
                f"{name} in rollout_vllm_kwargs would have no effect: MaxTextRollout takes its "
                "model from the actor, and its sampling from RolloutConfig. Drop it."
            )


def check_same_engine(given: Any, first: Any) -> None:
    """Raises if one call's config changes a field of the engine. It may leave the defaults."""
    for name in _OF_THE_ENGINE:
        if getattr(given, name) not in (getattr(c, name) for c in (first, type(first)())):
            raise ConfigError(
                f"{name} differs from the config that the rollout was made with, and cannot "
                "change. Set it there: in a cluster, in the config for training."
            )


def rollout_mesh(mesh: Mesh | None, rollout_config: Any) -> Mesh:
    """Returns a serving mesh with the config's sizes, or else with those of `mesh`'s axes."""
    if mesh is None or mesh.empty:
        mesh = serving_mesh()
    sizes = {
        "data": rollout_config.data_parallel_size,
        "expert": rollout_config.expert_parallel_size,
        "tensor": rollout_config.tensor_parallel_size,
    }
    if sizes["data"] == sizes["tensor"] == -1:
        sizes = parallelism_of(mesh) if sizes["expert"] == 1 else sizes | {"data": 1}
    return serving_mesh(list(mesh.devices.flat), **sizes)


def engine_arguments(rollout_config: Any, mesh: Mesh, dtype: Any, longest: int) -> dict[str, Any]:
    # Scoring a whole sequence takes a token more.
    needed = rollout_config.max_prompt_length + rollout_config.max_tokens_to_generate + 1
    arguments = {
        "dtype": jnp.dtype(rollout_config.data_type or dtype).name,
        "max_model_len": min(max(rollout_config.kv_cache_size, needed), longest),
        "max_logprobs": max(rollout_config.num_logprobs, 20),
        "logprobs_mode": "processed_logprobs",
    }
    for name, field in _ARGUMENTS.items():
        if (value := getattr(rollout_config, field)) is not None:
            arguments[name] = value
    if "gpu_memory_utilization" not in arguments and mesh.devices.flat[0].platform != "cpu":
        arguments["gpu_memory_utilization"] = 0.2  # As in Tunix: the trainer needs the rest.
    arguments |= rollout_config.rollout_vllm_kwargs
    return arguments | {"enable_return_routed_experts": returns_experts(rollout_config)}


def wants_trainer_logprobs(rollout_config: Any) -> bool:
    """Returns whether to score samples as a trainer does: unless a `logprobs_mode` is set.

    Tunix's default counts as unset. Renormalized over what top-k and top-p leave, the
    log-probabilities would put an on-policy ratio below 1.
    """
    name = _ARGUMENTS["logprobs_mode"]
    unchanged = getattr(rollout_config, name) == getattr(type(rollout_config), name)
    return unchanged and "logprobs_mode" not in rollout_config.rollout_vllm_kwargs


def returns_experts(rollout_config: Any) -> bool:
    return bool(rollout_config.return_routed_experts)


def with_maxtext_settings(
    arguments: dict[str, Any], rollout_config: Any, config: Config
) -> dict[str, Any]:
    """Returns `arguments` with MaxText's settings, where `RolloutConfig` has its defaults."""
    default = type(rollout_config)()
    chosen = {"max_model_len", *rollout_config.rollout_vllm_kwargs}
    for name, field in _ARGUMENTS.items():
        if getattr(rollout_config, field) != getattr(default, field):
            chosen.add(name)
    flags = {name: value for name, value in config.vllm_arguments().items() if name not in chosen}
    names = {"enable_dp_attention", *STORAGE_SETTINGS}
    additional = config.vllm_additional(config.model_dump(include=names, exclude_defaults=True))
    given = arguments.get("additional_config", {})
    keys = additional["maxtext_config"] | given.get("maxtext_config", {})
    if rollout_config.rollout_vllm_enable_dp_attention:
        keys["enable_dp_attention"] = True
    return arguments | flags | {"additional_config": additional | given | {"maxtext_config": keys}}


def about_the_model(rollout_config: Any, config: Config) -> Config:
    """Returns the model's name and the architecture keys that are among vLLM's arguments."""
    additional = rollout_config.rollout_vllm_additional_config or {}
    additional = rollout_config.rollout_vllm_kwargs.get("additional_config", additional)
    keys = config.vllm_additional({"model_name": config.model_name})["maxtext_config"]
    given = make_config(keys | additional.get("maxtext_config", {}))
    return Config(model_name=given.model_name, architecture=given.architecture)


def sampling_options(rollout_config: Any, config: Config, ends: list[int]) -> dict[str, Any]:
    best = rollout_config.num_logprobs
    wanted = rollout_config.return_logprobs
    options = {
        "max_tokens": rollout_config.max_tokens_to_generate,
        "temperature": rollout_config.temperature,
        "top_p": rollout_config.top_p or 1.0,
        "top_k": rollout_config.top_k or 0,
        "logprobs": best if best > 1 else 0 if wanted else None,
        "stop": config.stop_strings,
        "include_stop_str_in_output": True,  # As in Tunix's rollout, and in MaxText's.
        "skip_special_tokens": False,  # Stop strings are looked for in the text that is returned.
    }
    options |= rollout_config.rollout_vllm_sampling_kwargs
    options["detokenize"] = bool(options["stop"])
    stops = [*(options.get("stop_token_ids") or ()), *(rollout_config.eos_tokens or ())]
    # The engine has no tokenizer, and so no end token of its own.
    return options | {"stop_token_ids": stops + ([] if options.get("ignore_eos") else ends)}
