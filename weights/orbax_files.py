"""Finds a checkpoint under the path a user gives, and reads its arrays one at a time.

Arrays are opened with TensorStore, which Orbax writes with. A restore through Orbax would hold
the whole tree at once, and wants the devices that the checkpoint was saved on.
"""

import contextlib
import dataclasses
import itertools
import json
import logging
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts
from etils import epath

from maxtext_vllm import host
from maxtext_vllm.architecture import ModelConfig
from maxtext_vllm.errors import WeightsError
from maxtext_vllm.format_version import check_marker, check_version
from maxtext_vllm.transformer import HF_CONVENTION
from maxtext_vllm.versions import warn_if_untested
from maxtext_vllm.weights.stacking import Stack, match_tree, tree_path
from maxtext_vllm.weights.tensor_files import refuse_lfs_pointer

logger = logging.getLogger(__name__)

_ITEMS = ("items", "model_params")
_UNFINISHED = ".orbax-checkpoint-tmp"
_READ_BYTES = 64 << 20


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """`arrays` and `keys` are by path in MaxText's tree, and hold the model's weights alone."""

    path: epath.Path
    kind: str
    notes: dict[str, Any]
    arrays: dict[str, ts.TensorStore]
    keys: dict[str, list[str]]

    @property
    def step(self) -> int | None:
        return int(name) if (name := self.path.parent.name).isdecimal() else None

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(a.shape) for name, a in self.arrays.items() if name != HF_CONVENTION}

    @property
    def hf_convention(self) -> bool:
        return HF_CONVENTION in self.arrays

    def match(self, config: ModelConfig, scan_axis: int | None) -> dict[str, Stack]:
        """Where each of the model's weights lies. An error unless the whole tree fits."""
        bias_is_param = any(
            keys[:2] == ["params", "params"] and keys[-2:] == ["gate", "bias"]
            for keys in self.keys.values()
        )
        return match_tree(
            config, self.shapes, str(self.path), scan_axis=scan_axis, bias_is_param=bias_is_param
        )

    def read(self, name: str, axis: int | None) -> list[np.ndarray]:
        """An array's slices along `axis` as separate buffers, each to be freed once used."""
        array = self.arrays[name]
        with _reading(self.path, name):
            if axis is None:
                return [array.read().result()]
            shape = array.shape[:axis] + array.shape[axis + 1 :]
            layers = [np.empty(shape, array.dtype.numpy_dtype) for _ in range(array.shape[axis])]
            for region in _regions(array):
                block = np.moveaxis(array[region].read().result(), axis, 0)
                for layer, part in zip(layers[region[axis]], block, strict=True):
                    layer[region[:axis] + region[axis + 1 :]] = part
                host.return_freed_memory()
            return layers


def _regions(array: ts.TensorStore) -> Iterator[tuple[slice, ...]]:
    """Blocks of whole chunks: a chunk spans many layers, and must be decompressed only once."""
    block = list(array.chunk_layout.read_chunk.shape or array.shape)
    for axis in reversed(range(len(block))):
        repeats = max(1, _READ_BYTES // (math.prod(block) * array.dtype.numpy_dtype.itemsize))
        block[axis] = min(array.shape[axis], block[axis] * repeats)
    edges = (
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(array.shape, block, strict=True)
    )
    return itertools.product(*edges)


def open_checkpoint(location: str | os.PathLike[str]) -> Checkpoint:
    """From metadata alone. `location` is an item's folder, a step's, or a run's."""
    warn_if_untested("orbax-checkpoint")
    text = os.fspath(location)
    path = _find_item(epath.Path(text if "://" in text else Path(text).expanduser().absolute()))
    notes = _notes(path.parent)
    check_version(notes, str(path))
    with _reading(path, "_METADATA"):
        metadata = json.loads((path / "_METADATA").read_text())
    check_version(_custom_metadata(metadata), str(path))
    with _reading(path, "_METADATA"):
        leaves = [
            [str(key["key"]) for key in leaf["key_metadata"]]
            for leaf in metadata["tree_metadata"].values()
            if not leaf["value_metadata"].get("skip_deserialize")
        ]
    keys = {name: leaf for leaf in leaves if (name := tree_path(leaf))}
    context = ts.Context()
    opening = {
        name: ts.open(_spec(path, leaf, metadata), open=True, read=True, context=context)
        for name, leaf in keys.items()
    }
    arrays = {}
    for name, future in opening.items():
        with _reading(path, name):
            arrays[name] = future.result()
    checkpoint = Checkpoint(path, _kind(leaves), notes, arrays, keys)
    if checkpoint.hf_convention:
        (marker,) = checkpoint.read(HF_CONVENTION, None)
        check_marker(marker, str(path))
    return checkpoint


def _spec(path: epath.Path, keys: Sequence[str], metadata: dict[str, Any]) -> dict[str, Any]:
    base: Any = f"{path}/" if "://" in str(path) else {"driver": "file", "path": f"{path}/"}
    ocdbt = metadata["use_ocdbt"] if "use_ocdbt" in metadata else (path / "manifest.ocdbt").exists()
    return {
        "driver": "zarr3" if metadata.get("use_zarr3") else "zarr",
        "kvstore": {"driver": "ocdbt", "base": base} if ocdbt else base,
        "path": ".".join(keys),
        # Otherwise a lost chunk reads as zeros. Old writers left out chunks that were all zero.
        "fill_missing_data_reads": not metadata.get("store_array_data_equal_to_fill_value"),
    }


@contextlib.contextmanager
def _reading(path: epath.Path, name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, OSError) as error:
        for file in Path(str(path)).rglob("*"):
            if file.is_file():
                refuse_lfs_pointer(file)
        cause = str(error).split(" [")[0]
        raise WeightsError(
            f"{name} in {path} is missing, truncated or damaged. Copy the checkpoint again, or use "
            f"an earlier step. Cause: {cause}"
        ) from None


def _kind(leaves: list[list[str]]) -> str:
    roots = {keys[0] for keys in leaves}
    if "base" in roots:
        return "Tunix RL"
    if "opt_state" in roots:
        return "training state"
    return "parameters" if "params" in roots else "Tunix SFT"


def _notes(step: epath.Path) -> dict[str, Any]:
    return _custom_metadata(_step_metadata(step))


def _custom_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Another writer may have put any JSON value there."""
    custom = metadata.get("custom_metadata")
    return custom if isinstance(custom, dict) else {}


def _step_metadata(step: epath.Path) -> dict[str, Any]:
    file = step / "_CHECKPOINT_METADATA"
    with _reading(step, file.name):
        return json.loads(file.read_text()) if file.exists() else {}


def _finished(item: epath.Path) -> bool:
    """Orbax renames a folder when it is whole; where it cannot, it leaves a marker instead."""
    step = item.parent
    if _UNFINISHED in item.name or _UNFINISHED in step.name:
        return False
    if (item / "commit_success.txt").exists() or (step / "commit_success.txt").exists():
        return True
    return (
        "://" not in str(item) and _step_metadata(step).get("commit_timestamp_nsecs", 1) is not None
    )


def _item_in(folder: epath.Path) -> epath.Path | None:
    candidates = (folder, *(folder / name for name in _ITEMS))
    return next((item for item in candidates if (item / "_METADATA").exists()), None)


def _find_item(path: epath.Path) -> epath.Path:
    if not path.is_dir():
        raise WeightsError(f"{path} is not a folder. Check load_parameters_path.")
    if item := _item_in(path):
        if not _finished(item):
            raise WeightsError(
                f"{item} is unfinished: its save never completed. Use an earlier step."
            )
        return item
    unfinished = []
    for folder in (path / "checkpoints" / "actor", path / "checkpoints", path / "actor", path):
        children = list(folder.iterdir()) if folder.is_dir() else []
        unfinished += [child.name for child in children if _UNFINISHED in child.name]
        steps = [child for child in children if child.name.isdecimal()]
        for step in sorted(steps, key=lambda step: -int(step.name)):
            if (item := _item_in(step)) and _finished(item):
                logger.info("The newest complete step in %s is %s.", folder, step.name)
                if unfinished:
                    logger.warning("Passed over unfinished steps: %s.", ", ".join(unfinished))
                return item
            unfinished.append(step.name)
    detail = f" These are unfinished: {', '.join(sorted(set(unfinished)))}." if unfinished else ""
    raise WeightsError(
        f"{path} holds no complete Orbax checkpoint.{detail} Give a run's folder, a step's, or the "
        "`items` or `model_params` folder in one."
    )
