"""Writes a LoRA adapter in PEFT's format."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from maxtext_vllm.errors import WeightsError
from maxtext_vllm.families import family_of
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.weights.export import writers
from maxtext_vllm.weights.huggingface.checkpoint import usual_name
from maxtext_vllm.weights.lora.adapter import Adapter, LowRank
from maxtext_vllm.weights.lora.peft_config import CONFIG
from maxtext_vllm.weights.lora.peft_factors import linear_links, modules_of
from maxtext_vllm.weights.lora.peft_files import PREFIX, WEIGHTS

logger = logging.getLogger(__name__)


def write_adapter(folder: Path, adapter: Adapter, base: str, values: Mapping[str, Any]) -> None:
    """Writes `adapter`, given in transformers' convention. `values` is the base's config.json."""
    if not adapter.is_plain:
        raise WeightsError(
            f"{adapter.location} is in PEFT's format already, and only a LoRA of linear layers is "
            "written again. Copy its folder, or merge it with --to huggingface."
        )
    if adapter.tower:
        logger.warning("%s changes the vision tower too, which is left out.", adapter.location)
    in_memory = _names_in_memory(adapter.config, values)
    modules = {in_memory.get(name, name): update for name, update in _by_module(adapter)}
    tensors = {}
    for module, update in modules.items():
        tensors[f"{PREFIX}{module}.lora_A.weight"] = np.ascontiguousarray(update.a.T)
        tensors[f"{PREFIX}{module}.lora_B.weight"] = np.ascontiguousarray(update.b.T)
    writers.write_tensors(folder / WEIGHTS, tensors)
    ranks = {module: update.rank for module, update in modules.items()}
    alphas = {module: round(u.scale * u.rank, 9) for module, u in modules.items()}
    rank = max(ranks.values())
    alpha = max(alphas.values())
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {module: own for module, own in ranks.items() if own != rank},
        "alpha_pattern": {module: own for module, own in alphas.items() if own != alpha},
        "target_modules": sorted(modules),
    }
    writers.write_json(folder / CONFIG, config)


def _by_module(adapter: Adapter) -> Iterator[tuple[str, LowRank]]:
    table = linear_links(adapter.config)
    shared: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
    for path, update in adapter.updates.items():
        if path not in table:
            raise WeightsError(
                f"A LoRA of {path} is not exported. Merge with --to huggingface instead."
            )
        link = table[path]
        if any(link.rows_around):
            b = np.pad(update.scale * update.b, ((0, 0), link.rows_around))
            shared.setdefault(modules_of(link)[0], []).append((update.a, b))
            continue
        parts = link.columns or [np.arange(update.b.shape[1])]
        for module, columns in zip(modules_of(link), parts, strict=True):
            yield module, update._replace(b=update.b[:, columns])
    for module, pairs in shared.items():  # Kernels that are one module there. Their ranks add up.
        yield module, LowRank(np.hstack([a for a, _ in pairs]), np.vstack([b for _, b in pairs]), 1)


def _names_in_memory(config: ModelConfig, values: Mapping[str, Any]) -> dict[str, str]:
    """Maps the tensor table's module names to those in transformers' model, which PEFT goes by.

    A multimodal model nests its decoder, each family in its own way. Some rename modules too.
    """
    nested = "text_config" in values
    if not (nested or family_of(config).renamed_tensors):
        return {}
    import torch
    import transformers

    with torch.device("meta"):
        kind = transformers.AutoModelForImageTextToText if nested else transformers.AutoModel
        model = kind.from_config(transformers.AutoConfig.for_model(**values))
    modules = model.named_modules(prefix="" if nested else "model")
    return {usual_name(config, f"{name}.")[:-1]: name for name, _ in modules}
