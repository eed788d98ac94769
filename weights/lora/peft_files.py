"""The file of a PEFT adapter's tensors: safetensors, or a pickle that holds only tensors."""

from pathlib import Path

from maxtext_vllm.errors import WeightsError
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.huggingface.pickles import tensors_in_pickle
from maxtext_vllm.weights.huggingface.tensor_files import Stored, tensors_in

WEIGHTS = "adapter_model.safetensors"
ANY_WEIGHTS = WEIGHTS, "adapter_model.bin", "adapter_model.pt"
PREFIX = "base_model.model."


def find_weights(files: ModelFiles) -> Path | None:
    return next(filter(None, map(files.find, ANY_WEIGHTS)), None)


def stored_tensors(files: ModelFiles) -> dict[str, Stored]:
    if (path := find_weights(files)) is None:
        raise WeightsError(
            f"{files} has no {' or '.join(ANY_WEIGHTS)}. Name a folder that PEFT saved."
        )
    tensors = tensors_in(path) if path.name == WEIGHTS else tensors_in_pickle(path)
    return {name.removeprefix(PREFIX): stored for name, stored in tensors.items()}
