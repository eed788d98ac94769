"""Reads a LoRA adapter in PEFT's format, through the family's tensor table."""

import re
from collections.abc import Mapping

import numpy as np

from maxtext_vllm.errors import WeightsError
from maxtext_vllm.families import family_of
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.model.transformer import EMBEDDING, HEAD
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.huggingface.checkpoint import usual_name
from maxtext_vllm.weights.huggingface.tensor_files import Stored
from maxtext_vllm.weights.lora.adapter import Adapter, LowRank, TowerChange
from maxtext_vllm.weights.lora.peft_config import PeftConfig
from maxtext_vllm.weights.lora.peft_factors import PeftFactors, read_pair
from maxtext_vllm.weights.lora.peft_files import stored_tensors
from maxtext_vllm.weights.lora.peft_saved import read_saved, unwrapped


def read_adapter(files: ModelFiles, config: ModelConfig) -> Adapter:
    """Reads the adapter for the model `config`, which must be in transformers' convention."""
    peft = PeftConfig.read(files)
    everything = stored_tensors(files)
    stored = _of_the_decoder(everything, config)
    if not stored:
        raise WeightsError(f"{files} adapts nothing in the text model. Check the adapter.")
    whole = {name: each for name, each in stored.items() if ".lora_" not in name}
    saved = read_saved(whole, config, peft, str(files))
    factors = PeftFactors(
        {n: s for n, s in stored.items() if n not in whole}, config, peft, str(files)
    )
    updates = factors.updates()
    unties = config.vocab.tied and _parts_the_head(updates, saved)
    if config.vocab.tied and not unties:
        saved.pop(HEAD, None)
    others = {name: each for name, each in everything.items() if name not in stored}
    tower = _tower_changes(others, config, peft)
    return Adapter(str(files), config, updates, tower, saved, factors.magnitudes(), unties)


def _parts_the_head(updates: Mapping[str, LowRank], saved: Mapping[str, np.ndarray]) -> bool:
    """Returns whether a tied head comes to differ from the embedding."""
    if EMBEDDING in updates or HEAD in updates:
        return True
    if EMBEDDING in saved and HEAD in saved:
        return not np.array_equal(saved[EMBEDDING], saved[HEAD].T)
    return EMBEDDING in saved or HEAD in saved


def _of_the_decoder(stored: dict[str, Stored], config: ModelConfig) -> dict[str, Stored]:
    usual = {name: usual_name(config, name) for name in stored}
    unread = family_of(config).unread_tensors(config, usual.values())
    return {n: s for n, s in stored.items() if not any(re.fullmatch(u, usual[n]) for u in unread)}


def _tower_changes(
    stored: Mapping[str, Stored], config: ModelConfig, peft: PeftConfig
) -> dict[str, TowerChange]:
    """Returns the tower's changes. An empty one stands for factors that are not understood."""
    tower: dict[str, TowerChange] = {}
    factors: dict[str, dict[str, Stored]] = {}
    for name, tensor in stored.items():
        if "audio" in name or usual_name(config, name).startswith("model.layers."):
            continue  # Images never pass through these.
        module, is_factor, part = name.partition(".lora_")
        if is_factor:
            factors.setdefault(module, {})[part] = tensor
        elif ".original_module." not in name:
            tower[unwrapped(name)] = TowerChange(saved=tensor.read())
    axes = {"A.weight": 2, "B.weight": 2} | ({"magnitude_vector": 1} if peft.use_dora else {})
    for module, parts in factors.items():
        name = f"{module}.weight"
        if {part: len(tensor.shape) for part, tensor in parts.items()} != axes:
            tower[name] = TowerChange()
            continue
        update = read_pair(stored, module, peft.scale(module))
        lengths = parts["magnitude_vector"].read().astype(np.float32) if peft.use_dora else None
        if update.b.any() or peft.use_dora:  # Training on text alone leaves B at 0.
            tower[name] = tower.get(name, TowerChange())._replace(update=update, lengths=lengths)
    return tower
