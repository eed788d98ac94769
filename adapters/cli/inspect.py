"""`maxtext-vllm inspect`."""

import argparse
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from maxtext_vllm.adapters.cli.shared import print_table, settings_of
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families import read_config
from maxtext_vllm.families.common.quantization import read_scheme
from maxtext_vllm.weights.export.writers import write_config
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.huggingface import tensor_files
from maxtext_vllm.weights.huggingface.quantized import with_quantized
from maxtext_vllm.weights.lora import orbax_adapter, peft_files
from maxtext_vllm.weights.lora.peft_config import PeftConfig
from maxtext_vllm.weights.maxtext.describe import describe
from maxtext_vllm.weights.maxtext.orbax_files import Checkpoint, open_checkpoint
from maxtext_vllm.weights.maxtext.overrides import checked_config, maxtext_settings
from maxtext_vllm.weights.maxtext.run_record import RunRecord
from maxtext_vllm.weights.maxtext.stacking import is_scanned
from maxtext_vllm.weights.maxtext.synthesize import synthesize


def run(args: argparse.Namespace) -> None:
    settings = settings_of(args)
    files = ModelFiles(args.path)
    has_adapter = files.folder and peft_files.find_weights(files)
    if has_adapter or (files.folder and any(files.folder.glob("*.safetensors*"))):
        if args.write_config:
            raise ConfigError(
                f"{args.path} is a Hugging Face model: --write-config is for MaxText's."
            )
        if not has_adapter or files.find("config.json"):
            print_table(_huggingface(files))
        if has_adapter:
            print_table(_peft(files))
        return
    checkpoint = open_checkpoint(args.path)
    if orbax_adapter.ranks(checkpoint):
        if args.write_config:
            raise ConfigError(f"{args.path} holds a LoRA adapter. Use its base's config.json.")
        print_table(_orbax_adapter(checkpoint))
        return
    shapes = checkpoint.shapes
    marked = checkpoint.hf_convention
    found = describe(shapes, settings.architecture.get("param_scan_axis"))
    print_table(
        {
            "path": checkpoint.path,
            "kind": checkpoint.kind + (", in transformers' convention" if marked else ""),
            "layout": "unscanned"
            if found.scan_axis is None
            else f"scanned on axis {found.scan_axis}",
            "step": "unknown" if checkpoint.step is None else checkpoint.step,
            "family": " or ".join(family.model_type for family in found.families),
            **found.sizes,
            **_memory(shapes.values(), (array.dtype.name for array in checkpoint.arrays.values())),
        }
    )
    if args.write_config:
        path = Path(args.write_config).expanduser() / "config.json"
        _check_and_write(path, synthesize(found, settings), checkpoint, settings, force=args.force)


def _huggingface(files: ModelFiles) -> dict[str, Any]:
    config = read_config(files.config())
    tensors = with_quantized(tensor_files.list_tensors(files), read_scheme(files.config())).values()
    return {
        "path": files.folder,
        "kind": "Hugging Face",
        "layout": "safetensors",
        "family": config.family,
        **maxtext_settings(config),
        **_memory((tensor.shape for tensor in tensors), (tensor.dtype for tensor in tensors)),
    }


def _peft(files: ModelFiles) -> dict[str, Any]:
    config = PeftConfig.read(files)
    tensors = peft_files.stored_tensors(files)
    adapted = {name.partition(".lora_")[0] for name in tensors if ".lora_" in name}
    modules = {module.removesuffix(".base_layer") for module in adapted}
    saved = {"saved whole": _listed(config.modules_to_save)} if config.modules_to_save else {}
    return {
        "path": files.folder,
        "kind": f"{'DoRA' if config.use_dora else 'LoRA'} adapter, PEFT",
        "modules": _listed(module.rpartition(".")[2] for module in modules),
        **saved,
        "rank": _listed(map(config.rank, modules)),
        "alpha": config.lora_alpha,
        "scale": _listed(round(config.scale(module), 6) for module in modules),
        "parameters": f"{sum(math.prod(tensor.shape) for tensor in tensors.values()):,}",
    }


def _orbax_adapter(checkpoint: Checkpoint) -> dict[str, Any]:
    ranks = orbax_adapter.ranks(checkpoint)
    record = RunRecord.of(checkpoint)
    with_base = ", with its base's weights" if orbax_adapter.has_base(checkpoint) else ""
    return {
        "path": checkpoint.path,
        "kind": f"LoRA adapter, {checkpoint.kind}{with_base}",
        "layout": "scanned" if is_scanned(ranks) else "unscanned",
        "step": "unknown" if checkpoint.step is None else checkpoint.step,
        "modules": _listed(name.removesuffix("/kernel").rpartition("/")[2] for name in ranks),
        "rank": _listed(ranks.values()),
        "alpha": record.lora_alpha if record else "not stored: give the run's as lora.lora_alpha",
        "base": record.base_name if record else "not stored",
        "parameters": f"{sum(map(math.prod, checkpoint.shapes.values())):,}",
    }


def _listed(values: Iterable[Any]) -> str:
    return ", ".join(map(str, sorted(set(values))))


def _memory(shapes: Iterable[tuple[int, ...]], dtypes: Iterable[str]) -> dict[str, str]:
    count = sum(map(math.prod, shapes))
    unit, name = (2**30, "GiB") if count > 2**29 else (2**20, "MiB")
    sizes = f"{2 * count / unit:,.1f} {name} in bfloat16, {4 * count / unit:,.1f} {name} in float32"
    return {
        "parameters": f"{count:,}",
        "stored as": ", ".join(sorted(set(dtypes))),
        "memory needed": f"{sizes}, and the KV cache",
    }


def _check_and_write(
    path: Path, values: dict[str, Any], checkpoint: Checkpoint, settings: Config, *, force: bool
) -> None:
    if path.exists() and not force:
        raise ConfigError(f"{path} exists. Name another folder, or replace it with --force.")
    checkpoint.match(checked_config(values, settings), settings.architecture.get("param_scan_axis"))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_config(path, values)
    print(f"Wrote {path}. Load the checkpoint with it, and with the same model_name and settings.")
