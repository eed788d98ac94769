"""Reads a LoRA adapter in PEFT's format, through the family's tensor table."""

import re
from collections.abc import Mapping

import numpy as np

from maxtext_vllm.errors import WeightsError
from maxtext_vllm.families import family_of
from maxtext_vllm.families.common.tensors import Form
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.source import model_shapes
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.huggingface.checkpoint import usual_name
from maxtext_vllm.weights.huggingface.tables import Link, links
from maxtext_vllm.weights.huggingface.tensor_files import Stored, tensors_in
from maxtext_vllm.weights.lora.adapter import Adapter, LowRank
from maxtext_vllm.weights.lora.peft_config import PeftConfig
from maxtext_vllm.weights.matching import require_match

WEIGHTS = "adapter_model.safetensors"

PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.*)\.lora_[AB]\.weight")
_LINEAR = Form.LINEAR, Form.ROWS, Form.MERGING, Form.QKV_AND_Z, Form.B_AND_A


def linear_links(config: ModelConfig) -> dict[str, Link]:
    """Returns the links of the kernels that are linear modules in transformers."""
    table = links(config, model_shapes(config))
    return {path: link for path, link in table.items() if link.form in _LINEAR}


def modules_of(link: Link) -> list[str]:
    return [name.removesuffix(".weight") for name in link.names]


def stored_tensors(files: ModelFiles) -> dict[str, Stored]:
    if (path := files.find(WEIGHTS)) is None:
        raise WeightsError(
            f"{files} has no {WEIGHTS}. A pickle can run code and is never opened: save the "
            "adapter with safe_serialization=True."
        )
    return {name.removeprefix(PREFIX): stored for name, stored in tensors_in(path).items()}


def read_adapter(files: ModelFiles, config: ModelConfig) -> Adapter:
    """Reads the adapter for the model `config`, which must be in transformers' convention."""
    peft = PeftConfig.read(files)
    everything = stored_tensors(files)
    stored = _of_the_decoder(everything, config)
    table = linear_links(config)
    spelled = _spellings(stored, config, table, files)
    expected = {}
    for link in table.values():
        for usual, (outputs, inputs) in zip(
            modules_of(link), link.their_shapes.values(), strict=True
        ):
            if usual in spelled or peft.surely_targets(usual):
                module = spelled.get(usual, usual)
                expected[f"{module}.lora_A.weight"] = peft.rank(module), inputs
                expected[f"{module}.lora_B.weight"] = outputs, peft.rank(module)
    require_match({n: s.shape for n, s in stored.items()}, expected, f"The adapter in {files}")

    def read(module: str) -> LowRank:
        a, b = (everything[f"{module}.lora_{side}.weight"].read() for side in "AB")
        return LowRank(a.T.astype(np.float32), b.T.astype(np.float32), peft.scale(module))

    updates = {}
    for path, link in table.items():
        parts = {i: read(spelled[m]) for i, m in enumerate(modules_of(link)) if m in spelled}
        if parts and link.form is Form.ROWS:
            updates[path] = parts[0]._replace(b=parts[0].b[:, link.rows])
        elif parts:
            updates[path] = _joined(link, parts) if link.columns else parts[0]
    tower: dict[str, LowRank | None] = {}
    for name in everything.keys() - stored.keys():
        if "audio" in name or usual_name(config, name).startswith("model.layers."):
            continue  # Images never pass through these.
        module = re.sub(r"\.lora_[AB]\.weight$|\.\w+$", "", name)
        factors = [everything.get(f"{module}.lora_{side}.weight") for side in "AB"]
        if not (_FACTOR.fullmatch(name) and all(f and len(f.shape) == 2 for f in factors)):
            tower[module] = None
        elif (update := read(module)).b.any():  # Training on text alone leaves B at 0.
            tower.setdefault(module, update)
    return Adapter(str(files), config, updates, tower)


def _of_the_decoder(stored: dict[str, Stored], config: ModelConfig) -> dict[str, Stored]:
    usual = {name: usual_name(config, name) for name in stored}
    unread = family_of(config).unread_tensors(config, usual.values())
    return {n: s for n, s in stored.items() if not any(re.fullmatch(u, usual[n]) for u in unread)}


def _spellings(
    stored: Mapping[str, Stored], config: ModelConfig, table: Mapping[str, Link], files: ModelFiles
) -> dict[str, str]:
    """Returns the file's name for each adapted module, by its name in the family's table."""
    known = {module for link in table.values() for module in modules_of(link)}
    spelled = {}
    for name, tensor in stored.items():
        match = _FACTOR.fullmatch(name)
        if not match or "float" not in tensor.dtype or usual_name(config, match[1]) not in known:
            raise WeightsError(
                f"{files} holds {name}, which is no LoRA factor of one of this model's linear "
                "layers. Check that the adapter is for this model. If it adapts routed experts or "
                "embeddings, merge it with PEFT's merge_and_unload, and serve the result."
            )
        spelled[usual_name(config, match[1])] = match[1]
    if not spelled:
        raise WeightsError(f"{files} adapts nothing in the text model. Check the adapter.")
    return spelled


def _joined(link: Link, parts: Mapping[int, LowRank]) -> LowRank:
    """Joins the updates of two modules that are one kernel here. Their ranks add up."""
    rows = []
    for index, part in parts.items():
        b = np.zeros((part.rank, link.shape[1]), np.float32)
        b[:, link.columns[index]] = part.scale * part.b
        rows.append(b)
    return LowRank(np.hstack([part.a for part in parts.values()]), np.vstack(rows), 1.0)
