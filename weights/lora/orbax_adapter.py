"""A LoRA adapter as Tunix's trainers save it, from MaxText's model or from ours.

It is in the convention of its base's weights. Only our own runs record that base, and alpha.
"""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError, WeightsError
from maxtext_vllm.families.common.tensors import Form
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.source import model_shapes
from maxtext_vllm.weights.huggingface.tables import links
from maxtext_vllm.weights.lora.adapter import Adapter, LowRank
from maxtext_vllm.weights.matching import require_match
from maxtext_vllm.weights.maxtext.orbax_files import Checkpoint
from maxtext_vllm.weights.maxtext.run_record import RunRecord
from maxtext_vllm.weights.maxtext.stacking import SCAN_AXIS, Stack, is_scanned, stacks

_A = "_lora_a"
_B = "_lora_b"


def ranks(checkpoint: Checkpoint) -> dict[str, int]:
    """Returns the rank of each adapted kernel, by its stored name. With no adapter it is empty."""
    shapes = checkpoint.shapes.items()
    return {name.removesuffix(_A): shape[-1] for name, shape in shapes if name.endswith(_A)}


def has_base(checkpoint: Checkpoint) -> bool:
    return bool(without_adapter(checkpoint).shapes)


def without_adapter(checkpoint: Checkpoint) -> Checkpoint:
    arrays = {n: a for n, a in checkpoint.arrays.items() if not n.endswith((_A, _B))}
    return dataclasses.replace(checkpoint, arrays=arrays)


def read_adapter(
    checkpoint: Checkpoint, config: ModelConfig, settings: Config, record: RunRecord | None
) -> Adapter:
    found = ranks(checkpoint)
    _check_ranks(checkpoint, found, settings)
    alpha = _alpha(checkpoint, settings, record)
    layout = _match(checkpoint, config, found, settings.architecture.get("param_scan_axis"))
    updates = {}
    for name, stack in layout.items():
        factors = (checkpoint.read(name + side, stack.axes) for side in (_A, _B))
        for path, a, b in zip(stack.paths, *factors, strict=True):
            scale = alpha / found[name]
            updates[path] = LowRank(a.astype(np.float32), b.astype(np.float32), scale)
    return Adapter(str(checkpoint.path), config, updates)


def _check_ranks(checkpoint: Checkpoint, found: Mapping[str, int], settings: Config) -> None:
    if not found:
        raise WeightsError(
            f"{checkpoint.path} holds no LoRA weights. A whole model goes in load_parameters_path."
        )
    stored = sorted(set(found.values()))
    if settings.lora_rank and stored != [settings.lora_rank]:
        raise ConfigError(
            f"lora_rank is {settings.lora_rank}, and {checkpoint.path} has rank {stored}. Check "
            "that it is the run you mean, and drop lora_rank."
        )


def _alpha(checkpoint: Checkpoint, settings: Config, record: RunRecord | None) -> float:
    given = settings.lora_alpha
    if record and given not in (0, record.lora_alpha):
        raise ConfigError(
            f"lora_alpha is {given:g}, and {checkpoint.path} was trained with "
            f"{record.lora_alpha:g}. Drop lora.lora_alpha."
        )
    if not (record or given):
        raise ConfigError(
            f"{checkpoint.path} does not record LoRA's alpha, and a wrong one gives wrong answers. "
            "Set lora.lora_alpha to the run's."
        )
    return record.lora_alpha if record else given


def _match(
    checkpoint: Checkpoint, config: ModelConfig, found: Mapping[str, int], scan_axis: int | None
) -> dict[str, Stack]:
    """Returns the stack of each adapted kernel. Raises unless every factor fits."""
    stored = {n: shape for n, shape in checkpoint.shapes.items() if n.endswith((_A, _B))}
    axes = [SCAN_AXIS, 0] if scan_axis is None else [scan_axis]
    layouts = [
        {n: s for n, s in stacks(config, axis).items() if n in found and n.endswith("/kernel")}
        for axis in (axes if is_scanned(stored) else [None])
    ]
    expected = [_factor_shapes(config, layout, found) for layout in layouts]
    best = max(range(len(layouts)), key=lambda i: len(expected[i].items() & stored.items()))
    require_match(stored, expected[best], f"The adapter in {checkpoint.path}")
    return layouts[best]


def _factor_shapes(
    config: ModelConfig, layout: Mapping[str, Stack], found: Mapping[str, int]
) -> dict[str, tuple[int, ...]]:
    table = links(config, model_shapes(config))
    shapes = {}
    for name, stack in layout.items():
        first = stack.paths[0]
        kernel = table[first].shape
        inputs = math.prod(kernel[:-1]) if table[first].form is Form.MERGING else kernel[0]
        shapes[name + _A] = stack.shape({first: (inputs, found[name])})
        shapes[name + _B] = stack.shape({first: (found[name], math.prod(kernel) // inputs)})
    return shapes
