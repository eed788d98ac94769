"""The tensors in a model's safetensors files, one file or sharded, read one at a time."""

import dataclasses
import functools
import json
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath

import ml_dtypes
import numpy as np
import safetensors

from maxtext_vllm.errors import WeightsError
from maxtext_vllm.families import consolidated
from maxtext_vllm.format_version import check_version
from maxtext_vllm.weights.hub import ModelFiles, read_json

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
CHECKSUM_PREFIX = "crc32:"  # In the metadata of a file that we wrote, before each tensor's name.

_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "U8": "uint8"}
_EIGHT_BIT_FLOATS = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E8M0": ml_dtypes.float8_e8m0fnu}


@dataclasses.dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], np.ndarray]


def list_tensors(files: ModelFiles) -> dict[str, Stored]:
    """From the files' headers alone."""
    tensors: dict[str, Stored] = {}
    for path in shards(files):
        for name, stored in _header(path).items():
            if name in tensors:
                raise WeightsError(
                    f"{name} is in {path} and in another shard. Download them again."
                )
            tensors[name] = stored
    return tensors


def shards(files: ModelFiles) -> list[Path]:
    names = [consolidated.WEIGHTS] if files.consolidated else [SINGLE, consolidated.WEIGHTS]
    for name in names:
        if single := files.find(name):
            return [single]
        if index := files.find(f"{name}.index.json"):
            return _listed_shards(files, index)
    pickled = files.folder and [*files.folder.glob("*.bin"), *files.folder.glob("*.pt*")]
    hint = (
        f" {pickled[0].name} is a pickle, which can run code and is never opened."
        if pickled
        else ""
    )
    raise WeightsError(
        f"{files} has no weights: no {names[0]}, and no index of its shards.{hint} Use a "
        "safetensors copy of the model, give load_parameters_path for a MaxText checkpoint, or ask "
        "for random weights with --load-format dummy."
    )


def _listed_shards(files: ModelFiles, index: Path) -> list[Path]:
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise WeightsError(f"{index} has no weight_map from tensors to files. Download it again.")
    paths = []
    for name in sorted(set(names.values())):
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise WeightsError(f"{index} points outside its folder, to {name}. Do not trust it.")
        if (path := files.find(name)) is None:
            raise WeightsError(
                f"{files} lacks {name}, which {index.name} lists. Download it again."
            )
        paths.append(path)
    return paths


def _header(path: Path) -> dict[str, Stored]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            check_version(metadata, str(path))
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            return {
                name: Stored(
                    tuple(part.get_shape()),
                    _DTYPES.get(part.get_dtype(), part.get_dtype()),
                    functools.partial(_read, path, name, metadata.get(CHECKSUM_PREFIX + name)),
                )
                for name, part in slices.items()
            }
    except safetensors.SafetensorError as error:
        refuse_lfs_pointer(path)
        raise WeightsError(
            f"{path} is truncated or damaged ({error}). Download it again."
        ) from None


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version ") and b"git-lfs" in start:
        raise WeightsError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")


def checksum(tensor: np.ndarray) -> str:
    return f"{zlib.crc32(np.ravel(tensor).view(np.uint8).data):08x}"


def _read(path: Path, name: str, expected: str | None) -> np.ndarray:
    # Opened for each tensor: pages of an open file's mapping would count as this process's memory.
    with safetensors.safe_open(path, "numpy") as file:
        dtype = _EIGHT_BIT_FLOATS.get(file.get_slice(name).get_dtype())
        tensor = _read_as(path, name, dtype) if dtype else np.asarray(file.get_tensor(name))
    if expected and checksum(tensor) != expected:
        raise WeightsError(
            f"{name} in {path} is damaged: it does not match its checksum. Copy the file again. If "
            "you changed the tensor on purpose, save it without the old file's metadata."
        )
    return tensor


def _read_as(path: Path, name: str, dtype: type) -> np.ndarray:
    """safetensors gives NumPy no 8-bit floats."""
    with path.open("rb") as file:
        entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name]
        start, end = entry["data_offsets"]
        return (
            np.fromfile(file, np.uint8, end - start, offset=start)
            .view(dtype)
            .reshape(entry["shape"])
        )
