"""`maxtext-vllm compile`."""

import argparse
import dataclasses
import json
import logging
from typing import Any

import jax
from jax.sharding import Mesh

from maxtext_vllm.adapters.cli.compile_drafts import Drafts
from maxtext_vllm.adapters.cli.compile_report import step_report
from maxtext_vllm.adapters.cli.shared import log_to_stderr, print_table, settings_of
from maxtext_vllm.adapters.tpu.topology import Slice
from maxtext_vllm.compat.jax.cross_compile import as_if_on
from maxtext_vllm.compat.jax.gpu_topology import GpuHost
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError, optional_import
from maxtext_vllm.families.common.quantization import read_scheme
from maxtext_vllm.families.towers import read_tower, tower_family
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.runtime.media.embeddings import MediaLimits
from maxtext_vllm.runtime.memory import DEFAULT_SHARE
from maxtext_vllm.runtime.model_runner import Limits, ModelRunner
from maxtext_vllm.runtime.sampling.sampler import LogprobOptions
from maxtext_vllm.runtime.sharding_plan import check_sharding
from maxtext_vllm.sharding import configured_mesh, parallelism_of, serving_mesh
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.huggingface.checkpoint import expected_layouts
from maxtext_vllm.weights.load import checkpoint_path, config_values
from maxtext_vllm.weights.maxtext.overrides import checked_config

logger = logging.getLogger(__name__)

_MAX_LOGPROBS = 20  # vLLM's default.
_SERVING_FLAGS = "max_model_len", "max_num_seqs", "max_num_batched_tokens", "speculative_config"


def run(args: argparse.Namespace) -> int:
    target = _target(args.topology)
    report = _training_report(args, target) if args.train else _serving_report(args, target)
    if args.json:
        print(json.dumps(report))
    else:
        print_table({_title(name): _shown(name, value) for name, value in report.items()})
    if report["fits"] and report.get("settings_to_add"):
        logger.warning("This holds if train-rl is also given %s.", report["settings_to_add"])
    if not report["fits"]:
        remedy = "LoRA, or shorter samples" if args.train else "or a smaller --max-model-len"
        logger.error("It does not fit. Use more chips, %s.", remedy)
    return int(not report["fits"])


def _training_report(args: argparse.Namespace, target: Slice | GpuHost) -> dict[str, Any]:
    for name in _SERVING_FLAGS:
        if getattr(args, name) is not None:
            raise ConfigError(
                f"--{name.replace('_', '-')} is for serving. With --train, give train-rl's "
                "settings, such as max_target_length and rl.num_generations."
            )
    inputs = optional_import("adapters.tunix.train.settings.rl")
    settings, config = inputs.read_settings(args.settings)
    model = checked_config(
        config_values(ModelFiles(args.model, token=config.token), config), config
    )
    log_to_stderr()
    jax.config.update("jax_platforms", "cpu")
    devices = target.devices()
    if len({device.process_index for device in devices}) > 1:
        raise ConfigError(f"compile --train takes one host, and {target.name} has several.")
    room = int(target.bytes_per_chip * DEFAULT_SHARE)
    report = optional_import("adapters.tunix.train.rl.estimate").step_report
    return {
        "topology": target.name,
        "chips": len(devices),
        "memory_bytes_per_chip": target.bytes_per_chip,
        "usable_bytes_per_chip": room,
        **report(model, settings, config, devices, room, target.compiler_options),
    }


def _serving_report(args: argparse.Namespace, target: Slice | GpuHost) -> dict[str, Any]:
    settings = settings_of(args)
    files = ModelFiles(args.model, token=settings.token)
    values = config_values(files, settings)
    config = checked_config(values, settings)
    scheme = None if checkpoint_path(files, settings) else read_scheme(values)
    layouts = expected_layouts(config, scheme) if scheme else {}
    counts = args.max_num_seqs, args.max_num_batched_tokens, args.max_model_len
    if any(count is not None and count < 1 for count in counts):
        raise ConfigError("The lengths and counts must be 1 or more.")
    log_to_stderr()
    jax.config.update("jax_platforms", "cpu")  # Leaves a real accelerator to whoever is using it.
    mesh = _mesh(config, settings, target.devices())
    length = args.max_model_len or settings.max_target_length or min(config.max_positions, 8192)
    limits = Limits(
        length,
        args.max_num_seqs or 256,
        args.max_num_batched_tokens or 2048,
        cache_groups=True,
        dp_attention=settings.enable_dp_attention,
    )
    logprobs = LogprobOptions(min(_MAX_LOGPROBS, config.vocab.size))
    drafts = Drafts.asked_for(args, config, settings)
    limits = drafts.target_limits(limits, config)
    limits = dataclasses.replace(limits, media=_media_limits(values, config, settings, limits))
    runner = ModelRunner.build(config, mesh, limits, settings, logprobs=logprobs)
    sizes = parallelism_of(mesh)
    with as_if_on(mesh):
        runner.weights.update(runner.preparer.abstract(runner.dtype, layouts))
        drafter, draft_bytes = drafts.abstract_runner(runner)
        weight_bytes = runner.weights.nbytes + draft_bytes
        if tower := runner.tower:
            tower.weights.update(tower.preparer.abstract(tower.dtype))
            weight_bytes += tower.weights.nbytes
        room = int(target.bytes_per_chip * (settings.hbm_utilization_vllm or DEFAULT_SHARE))
        report = {
            "topology": target.name,
            "hosts": len({device.process_index for device in mesh.devices.flat}),
            "chips": mesh.size,
            **{f"{axis}_parallelism": size for axis, size in sizes.items()},
            "attention_groups": runner.plan.attention_groups,
            "max_model_len": length,
            "memory_bytes_per_chip": target.bytes_per_chip,
            "weight_bytes_per_chip": weight_bytes,
            **step_report(
                runner, drafter, drafts.count, room - weight_bytes, target.compiler_options
            ),
        }
    return report | {"fits": report["kv_cache_tokens"] >= length * runner.plan.attention_groups}


def _media_limits(
    values: dict[str, Any], config: ModelConfig, settings: Config, limits: Limits
) -> MediaLimits | None:
    """Returns room for a vision model's tower, for images as its published processor sizes them."""
    if not (family := tower_family(values)) or settings.use_multimodal is False:
        return None
    tower = read_tower(values, config)
    longest = min(tower.tile_tokens or family.largest_image, limits.max_length)
    return MediaLimits(tower.media, tower, max(limits.max_tokens, longest), longest)


def _target(name: str) -> Slice | GpuHost:
    faults = []
    for kind in Slice, GpuHost:
        try:
            return kind.named(name)
        except ConfigError as error:
            faults.append(str(error).partition(". ")[2])
    raise ConfigError(f"Unknown topology {name!r}. {' '.join(faults)}")


def _mesh(config: ModelConfig, settings: Config, devices: list[jax.Device]) -> Mesh:
    """Returns the mesh that the settings give, or else one over every chip.

    That one has as much tensor parallelism as divides both the chips and the model.
    """
    if any(name.startswith("ici_") for name in settings.model_dump(exclude_defaults=True)):
        return configured_mesh(settings, devices)
    count = len(devices)
    tensors = [1] if settings.enable_expert_parallel else range(count, 0, -1)
    for tensor in (n for n in tensors if count % n == 0):
        try:
            check_sharding(config, count // tensor, tensor)
        except ConfigError:
            continue
        return serving_mesh(devices, expert=count // tensor, tensor=tensor)
    return serving_mesh(devices, tensor=count)  # Whose refusal lists the sizes that work.


def _title(name: str) -> str:
    return name.replace("_bytes", "").replace("_", " ")


def _shown(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if name == "flops":
        return f"{value / 1e12:,.1f} TFLOP"
    return f"{value / 2**30:.2f} GiB" if "bytes" in name else str(value)
