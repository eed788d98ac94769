"""The file of a PEFT adapter's tensors: safetensors, or a pickle that holds only tensors."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from maxtext_vllm.errors import WeightsError
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.huggingface.tensor_files import Stored, refuse_lfs_pointer, tensors_in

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
    tensors = tensors_in(path) if path.name == WEIGHTS else _unpickled(path)
    return {name.removeprefix(PREFIX): stored for name, stored in tensors.items()}


def _unpickled(path: Path) -> dict[str, Stored]:
    import torch  # Only here, so that MaxEngine runs without it.

    refuse_lfs_pointer(path)
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise anything.
        raise WeightsError(
            f"{path} is damaged, or holds more than tensors, which could run code "
            f"({type(error).__name__}). Download it again, or save it with safe_serialization=True."
        ) from None
    if not isinstance(tensors, dict) or not all(
        isinstance(name, str) and isinstance(each, torch.Tensor) for name, each in tensors.items()
    ):
        raise WeightsError(
            f"{path} is not a dictionary of tensors. Save the adapter with PEFT's save_pretrained."
        )

    def read(tensor: Any, dtype: str) -> np.ndarray:
        data: np.ndarray = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
        return data.view(dtype).reshape(tensor.shape)

    dtypes = {name: str(each.dtype).removeprefix("torch.") for name, each in tensors.items()}
    return {
        name: Stored(tuple(each.shape), dtypes[name], functools.partial(read, each, dtypes[name]))
        for name, each in tensors.items()
    }
