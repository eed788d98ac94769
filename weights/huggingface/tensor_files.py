"""The tensors in a model's safetensors files, one file or sharded, read one at a time."""

import contextlib
import dataclasses
import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np
import safetensors
from numpy.typing import DTypeLike

from maxtext_vllm.errors import WeightsError
from maxtext_vllm.families import consolidated
from maxtext_vllm.format_version import check_version
from maxtext_vllm.weights.hub import ModelFiles, read_json

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
CHECKSUM_PREFIX = "crc32:"  # In the metadata of a file that we wrote, before each tensor's name.
SAMPLE = 1024  # The most bytes that `Stored.sample` gives.

_BLOCK = 16 << 20
_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "U8": "uint8"}
_NUMPY_DTYPES: dict[str, DTypeLike] = {
    **_DTYPES,
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}


@dataclasses.dataclass(frozen=True)
class Stored:
    """A stored tensor. If a file holds it as it is, `mapped` reads only what is indexed."""

    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], np.ndarray]
    mapped: Callable[[], np.ndarray] | None = dataclasses.field(default=None, kw_only=True)
    sample: Callable[[], bytes] = dataclasses.field(default=bytes, kw_only=True)

    def lazily(self) -> np.ndarray:
        return (self.mapped or self.read)()


def list_tensors(files: ModelFiles) -> dict[str, Stored]:
    """Returns the model's tensors by name. It reads only the files' headers."""
    return joined_shards(shards(files), tensors_in)


def joined_shards(
    paths: Iterable[Path], read: Callable[[Path], dict[str, Stored]]
) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for path in paths:
        for name, stored in read(path).items():
            if name in tensors:
                raise WeightsError(
                    f"{name} is in {path} and in another shard. Download them again."
                )
            tensors[name] = stored
    return tensors


def shards(files: ModelFiles) -> list[Path]:
    names = [consolidated.WEIGHTS] if files.consolidated else [SINGLE, consolidated.WEIGHTS]
    for name in names:
        if paths := shards_named(files, name):
            return paths
    pickled = files.folder and [*files.folder.glob("*.bin"), *files.folder.glob("*.pt*")]
    hint = f" {pickled[0].name} is a pickle, from which a model is not read." if pickled else ""
    raise WeightsError(
        f"{files} has no weights: no {names[0]}, and no index of its shards.{hint} Use a "
        "safetensors copy of the model, give load_parameters_path for a MaxText checkpoint, or ask "
        "for random weights with --load-format dummy."
    )


def shards_named(files: ModelFiles, name: str) -> list[Path]:
    """Returns that file, or else those that its index lists, or else none."""
    if single := files.find(name):
        return [single]
    index = files.find(f"{name}.index.json")
    return _listed_shards(files, index) if index else []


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


def tensors_in(path: Path) -> dict[str, Stored]:
    """Returns the tensors in one file, by name.

    safetensors only checks the file: it would parse it again to read a tensor, and it has no FP8.
    """
    try:
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
            entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            contents = _Contents(path, file.tell(), _identity(file))
    except safetensors.SafetensorError as error:
        refuse_lfs_pointer(path)
        raise WeightsError(
            f"{path} is truncated or damaged ({error}). Download it again."
        ) from None
    metadata = entries.pop("__metadata__", None) or {}
    check_version(metadata, str(path))
    tensors = {}
    for name, entry in entries.items():
        tensor = _Tensor(contents, name, entry, metadata.get(CHECKSUM_PREFIX + name))
        dtype = _DTYPES.get(entry["dtype"], entry["dtype"])
        tensors[name] = Stored(
            tuple(entry["shape"]), dtype, tensor.read, mapped=tensor.mapped, sample=tensor.sample
        )
    return tensors


def _identity(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


@dataclasses.dataclass(frozen=True)
class _Contents:
    """What follows a file's header."""

    path: Path
    start: int
    identity: tuple[int, int]

    @contextlib.contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        with self.path.open("rb") as file:
            self._require_unchanged(file)
            yield file
            self._require_unchanged(file)

    def _require_unchanged(self, file: BinaryIO) -> None:
        if _identity(file) != self.identity:
            raise WeightsError(f"{self.path} changed while it was loaded. Load it again.")


class _Tensor:
    def __init__(
        self, contents: _Contents, name: str, entry: dict[str, Any], expected: str | None
    ) -> None:
        first, end = entry["data_offsets"]
        self._contents = contents
        self._title = f"{name} in {contents.path}"
        self._entry = entry
        self._expected = expected
        self._start = contents.start + first
        self._size = end - first

    def read(self) -> np.ndarray:
        with self._contents.opened() as file:
            data = np.fromfile(file, np.uint8, self._size, offset=self._start)
        self._check([data])
        return self._typed(data)

    def mapped(self) -> np.ndarray:
        """Maps the tensor into memory. If it has a checksum, it is first read through once."""
        with self._contents.opened() as file:
            file.seek(self._start)
            sizes = (min(_BLOCK, self._size - done) for done in range(0, self._size, _BLOCK))
            self._check(map(file.read, sizes))
            return self._typed(np.asarray(np.memmap(file, np.uint8, "r", self._start, self._size)))

    def sample(self) -> bytes:
        with self._contents.opened() as file:
            file.seek(self._start + self._size // 2)
            return file.read(min(SAMPLE, self._size // 2))

    def _check(self, blocks: Iterable[Any]) -> None:
        if self._expected and _checksum_of(blocks) != self._expected:
            raise WeightsError(
                f"{self._title} is damaged: it does not match its checksum. Copy the file again. "
                "If you changed the tensor on purpose, save it without the old file's metadata."
            )

    def _typed(self, data: np.ndarray) -> np.ndarray:
        dtype = self._entry["dtype"]
        if dtype not in _NUMPY_DTYPES:
            raise WeightsError(
                f"{self._title} is {dtype}, which is not read. Use the model's bfloat16 or float32 "
                "checkpoint."
            )
        return data.view(_NUMPY_DTYPES[dtype]).reshape(self._entry["shape"])


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version ") and b"git-lfs" in start:
        raise WeightsError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")


def checksum(tensor: np.ndarray) -> str:
    return _checksum_of([np.ravel(tensor).view(np.uint8).data])


def _checksum_of(blocks: Iterable[Any]) -> str:
    value = 0
    for block in blocks:
        value = zlib.crc32(block, value)
    return f"{value:08x}"
