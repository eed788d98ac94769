"""The tensors in one of PyTorch's pickles, read so that no code in the file can run."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from maxtext_vllm.errors import WeightsError
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.huggingface.tensor_files import (
    SAMPLE,
    SINGLE,
    Stored,
    joined_shards,
    list_tensors,
    refuse_lfs_pointer,
    shards_named,
)

PICKLE = "pytorch_model.bin"


def tensors_or_pickles(files: ModelFiles) -> dict[str, Stored]:
    """Returns a model's tensors by name, from its pickles if it has no safetensors files."""
    pickles = [] if shards_named(files, SINGLE) else shards_named(files, PICKLE)
    return joined_shards(pickles, tensors_in_pickle) if pickles else list_tensors(files)


def tensors_in_pickle(path: Path) -> dict[str, Stored]:
    import torch  # Slow, and seldom needed.

    def stored(tensor: Any) -> Stored:
        dtype = str(tensor.dtype).removeprefix("torch.")

        def data() -> np.ndarray:
            return np.asarray(tensor.detach().flatten().contiguous().view(torch.uint8))

        def read() -> np.ndarray:
            return data().view(dtype).reshape(tensor.shape).copy()

        def sample() -> bytes:
            return data()[tensor.nbytes // 2 :][:SAMPLE].tobytes()

        return Stored(tuple(tensor.shape), dtype, read, sample=sample)

    refuse_lfs_pointer(path)
    try:
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # A damaged pickle can raise anything.
        raise WeightsError(
            f"{path} is damaged, or holds more than tensors, which could run code "
            f"({type(error).__name__}). Download it again, or use a safetensors copy."
        ) from None
    if not isinstance(tensors, dict) or not all(
        isinstance(name, str) and isinstance(each, torch.Tensor) for name, each in tensors.items()
    ):
        raise WeightsError(f"{path} is not a dictionary of tensors. Save the model's state_dict.")
    return {name: stored(each) for name, each in tensors.items()}
