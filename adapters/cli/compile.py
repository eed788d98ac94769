"""`maxtext-vllm compile`."""

import argparse
import json
import logging
from typing import Any

import jax
from jax.sharding import Mesh

from maxtext_vllm.adapters import tpu
from maxtext_vllm.adapters.cli.shared import log_to_stderr, print_table, settings_of
from maxtext_vllm.adapters.tpu.topology import Slice, as_if_on
from maxtext_vllm.architecture import ModelConfig
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.runtime import ahead
from maxtext_vllm.runtime.split import WIDE, check_split
from maxtext_vllm.runtime.step import Limits, Runtime
from maxtext_vllm.sharding import configured_mesh, parallelism_of, serving_mesh
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.load import config_values, layout_for
from maxtext_vllm.weights.overrides import checked_config

logger = logging.getLogger(__name__)

_SHARE = 0.9


def run(args: argparse.Namespace) -> int:
    settings, target = settings_of(args), Slice.named(args.topology)
    files = ModelFiles(args.model, token=settings.token)
    config = checked_config(config_values(files, settings), settings)
    if min(args.max_num_seqs, args.max_num_batched_tokens, args.max_model_len or 1) < 1:
        raise ConfigError("The lengths and counts must be 1 or more.")
    log_to_stderr()
    jax.config.update("jax_platforms", "cpu")  # Leaves a real TPU to whoever is using it.
    mesh = _mesh(config, settings, target.devices())
    length = args.max_model_len or settings.max_target_length or min(config.max_positions, 8192)
    most = args.max_num_seqs, args.max_num_batched_tokens
    limits = Limits(tpu.page_size(length, args.max_num_seqs), length, *most)
    runtime = Runtime(layout_for(config, mesh, settings), limits, tpu.kernel_offer("tpu"))
    sizes, hosts = parallelism_of(mesh), len({device.process_index for device in mesh.devices.flat})
    one_axis = mesh.size in (sizes["tensor"], sizes["expert"])
    if hosts > 1 and not (one_axis and runtime.layout.split.head_axes == WIDE):
        raise ConfigError(
            f"{target.name} has {hosts} hosts, over which a model is split only by tensor or by "
            f"expert parallelism, with heads that divide. {sizes} is not that. Use a smaller slice."
        )
    with as_if_on(mesh):
        ahead.describe_weights(runtime, runtime.layout.dtype)
        room = int(target.bytes_per_chip * (settings.hbm_utilization_vllm or _SHARE))
        report = {
            "topology": target.name,
            "chips": mesh.size,
            **{f"{axis}_parallelism": size for axis, size in sizes.items()},
            "max_model_len": length,
            "memory_bytes_per_chip": target.bytes_per_chip,
            "weight_bytes_per_chip": runtime.weight_bytes,
            **_compiled(runtime, room - runtime.weight_bytes),
        }
    report["fits"] = fits = report["kv_cache_tokens"] >= length
    if args.json:
        print(json.dumps(report))
    else:
        print_table({_title(name): _shown(name, value) for name, value in report.items()})
    if not fits:
        logger.error("It does not fit. Use more chips, or a smaller --max-model-len.")
    return int(not fits)


def _mesh(config: ModelConfig, settings: Config, devices: list[jax.Device]) -> Mesh:
    """As the settings say; or else over every chip, with as much tensor parallelism as divides."""
    if any(name.startswith("ici_") for name in settings.model_dump(exclude_defaults=True)):
        return configured_mesh(settings, devices)
    count = len(devices)
    tensors = [1] if settings.enable_expert_parallel else range(count, 0, -1)
    for tensor in (n for n in tensors if count % n == 0):
        try:
            check_split(config, count // tensor, tensor)
        except ConfigError:
            continue
        return serving_mesh(devices, expert=count // tensor, tensor=tensor)
    return serving_mesh(devices, tensor=count)  # Whose refusal lists the sizes that work.


def _compiled(runtime: Runtime, room: int) -> dict[str, Any]:
    """Compiles the smallest and the largest step, with a pool that takes all the room."""
    pages, buckets = room // runtime.page_bytes, runtime.token_buckets
    if pages < 1:
        return {"kv_cache_tokens": 0, "compiled": False}
    # Sampling keeps a few copies of the logits.
    head = ahead.compile_head(runtime).memory_analysis()
    working = head.temp_size_in_bytes + 8 * head.output_size_in_bytes
    page_bytes, in_place, kernels = runtime.page_bytes, True, True
    layer_bytes = runtime.page_bytes / len(runtime.config.layers)
    pages = max(1, pages // 2)  # Leaves the compiler room to report a large step, not to refuse it.
    for size in dict.fromkeys((buckets.sizes[0], buckets.largest)):
        logger.info("Compiling a step of %d tokens.", size)
        for layers, program in ahead.compile_layers(runtime, size, pages):
            memory, count = program.memory_analysis(), layers.stop - layers.start
            results = memory.output_size_in_bytes - memory.alias_size_in_bytes
            working = max(working, memory.temp_size_in_bytes + 2 * results)
            # On a chip, arrays are padded to whole tiles.
            padding = memory.alias_size_in_bytes / (count * pages * layer_bytes)
            page_bytes = max(page_bytes, round(runtime.page_bytes * padding))
            in_place &= padding >= 1
            kernels &= "RPA" in program.as_text()
    tokens = max(room - working, 0) // page_bytes * runtime.limits.page_size
    return {
        "working_bytes_per_chip": working,
        "kv_cache_tokens": tokens,
        "compiled": True,
        "pallas_attention": kernels,
        "cache_updated_in_place": in_place,
    }


def _title(name: str) -> str:
    return name.replace("_bytes", "").replace("_", " ")


def _shown(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value / 2**30:.2f} GiB" if "bytes" in name else str(value)
