"""What must be the same on every host. With any difference their shards would not fit together."""

import dataclasses
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from vllm.config import VllmConfig

import maxtext_vllm
from maxtext_vllm.adapters.vllm.config import gpus, parallel
from maxtext_vllm.adapters.vllm.config.loading import model_files, runner_settings
from maxtext_vllm.adapters.vllm.config.model import config_values
from maxtext_vllm.adapters.vllm.config.settings import engine_settings
from maxtext_vllm.adapters.vllm.config.speculative_flags import draft_files
from maxtext_vllm.backends.base import GPU_SETTING, TPU_SETTING
from maxtext_vllm.config import Config
from maxtext_vllm.source import Source
from maxtext_vllm.utils import host, versions
from maxtext_vllm.weights.fingerprint import fingerprint
from maxtext_vllm.weights.lora.adapter import Merged

_PACKAGES = ("maxtext-vllm", "vllm-tpu", "jax", "jaxlib", "flax", "numpy", "libtpu")
_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", GPU_SETTING, TPU_SETTING)
_SECTIONS = ("model", "cache", "scheduler", "lora", "speculative", "reasoning", "aux_output")

# Where files lie, and what only the first host's front end reads.
_EACH_HOSTS_OWN = frozenset(
    """
    model tokenizer hf_config_path revision code_revision tokenizer_revision hf_token
    load_parameters_path lora_restore_path hf_lora_adapter_path
    served_model_name generation_config override_generation_config stream_interval
    """.split()
)


def describe_settings(vllm_config: VllmConfig) -> dict[str, Any]:
    described: dict[str, Any] = {
        f"{name}'s version": versions.installed(name) for name in _PACKAGES
    }
    described["the digest of maxtext-vllm's code"] = _code_digest()
    described |= {name: os.environ.get(name) for name in _VARIABLES}
    if not (gpus.expects_gpu() or host.on_tpu()):  # Unlike ones round differently.
        described["the kind of processor"] = host.processor()
    described |= {f"{axis} parallelism": n for axis, n in parallel.mesh_sizes(vllm_config).items()}
    described["load_format"] = vllm_config.load_config.load_format
    for section in _SECTIONS:
        config = getattr(vllm_config, f"{section}_config")
        described[f"the use of {section}_config"] = config is not None
        if config is not None:
            fields = {each.name: getattr(config, each.name) for each in dataclasses.fields(config)}
            described |= _plain(fields, f"{section}_config.")
    return described | _plain(runner_settings(vllm_config).model_dump(), "maxtext_config.")


def describe_model(vllm_config: VllmConfig, source: Source) -> dict[str, Any]:
    """Returns what the hosts compare of their models. Weights are sampled, and not read whole."""
    described = describe_config(vllm_config, source)
    settings = engine_settings(vllm_config)
    described["the weights' fingerprint"] = fingerprint(model_files(vllm_config), settings)
    if isinstance(source, Merged):
        described["the merged adapter's digest"] = source.adapter_digest
    if files := draft_files(vllm_config):
        described["the drafter's fingerprint"] = fingerprint(files, Config())
    return described


def describe_config(vllm_config: VllmConfig, source: Source) -> dict[str, Any]:
    values = config_values(vllm_config.model_config)
    described = {f"{key} in config.json": value for key, value in values.items() if key[0] != "_"}
    described["the weights' convention"] = source.config.convention
    if (model := vllm_config.model_config).supports_multimodal_inputs:
        images = model.get_multimodal_config()
        described["the settings for images"] = repr(
            (images.limit_per_prompt, images.mm_processor_kwargs)
        )
    return described


def _plain(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {
        prefix + name: str(value) if isinstance(value, torch.dtype) else value
        for name, value in values.items()
        if name not in _EACH_HOSTS_OWN and _is_plain(value)
    }


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return not any(isinstance(item, torch.dtype) or not _is_plain(item) for item in items)
    return isinstance(value, bool | int | float | str | torch.dtype | None)


def _code_digest() -> str:
    """Returns a digest of this package's Python files, since two checkouts may have one version."""
    files = []
    for folder, _, names in os.walk(Path(maxtext_vllm.__file__).parent, followlinks=True):
        files += [Path(folder, name) for name in names if name.endswith(".py")]
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(files)))).hexdigest()[:16]
