"""Reads an Orbax checkpoint's arrays one at a time.

Arrays are opened with TensorStore, which Orbax writes with. A restore through Orbax would hold
the whole tree at once, and wants the devices that the checkpoint was saved on.
"""

import dataclasses
import itertools
import json
import logging
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorstore as ts
from etils import epath

from maxtext_vllm import host
from maxtext_vllm.architecture import ModelConfig
from maxtext_vllm.format_version import check_marker, check_version
from maxtext_vllm.transformer import HF_CONVENTION
from maxtext_vllm.versions import warn_if_untested
from maxtext_vllm.weights.orbax_folders import find_item, reading, step_metadata, step_number
from maxtext_vllm.weights.stacking import Stack, match_tree, tree_path

logger = logging.getLogger(__name__)

_REPLICAS = "inner_state"  # DiLoCo's. Each array in it leads with an axis of replicas.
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
        return step_number(self.path.parent)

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

    def read(self, name: str, axes: tuple[int, ...] = ()) -> list[np.ndarray]:
        """An array's slices along `axes` as separate buffers, each to be freed once used."""
        array = self.arrays[name]
        with reading(self.path, name):
            if not axes:
                return [array.read().result()]
            others = [axis for axis in range(array.ndim) if axis not in axes]
            shape = [array.shape[axis] for axis in others]
            layers = {
                index: np.empty(shape, array.dtype.numpy_dtype)
                for index in np.ndindex(*(array.shape[axis] for axis in axes))
            }
            for region in _regions(array):
                block = array[region].read().result().transpose(*axes, *others)
                for index in np.ndindex(block.shape[: len(axes)]):
                    pairs = zip(axes, index, strict=True)
                    layer = layers[tuple(region[axis].start + i for axis, i in pairs)]
                    layer[tuple(region[axis] for axis in others)] = block[index]
                host.return_freed_memory()
            return list(layers.values())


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
    path = find_item(location)
    notes = _custom_metadata(step_metadata(path.parent))
    check_version(notes, str(path))
    with reading(path, "_METADATA"):
        metadata = json.loads((path / "_METADATA").read_text())
    check_version(_custom_metadata(metadata), str(path))
    with reading(path, "_METADATA"):
        leaves = [
            [str(key["key"]) for key in leaf["key_metadata"]]
            for leaf in metadata["tree_metadata"].values()
            if not leaf["value_metadata"].get("skip_deserialize")
        ]
    keys = {name: leaf for leaf in leaves if (name := _weight_path(leaf))}
    context = ts.Context()
    opening = {
        name: ts.open(_spec(path, leaf, metadata), open=True, read=True, context=context)
        for name, leaf in keys.items()
    }
    arrays = {}
    for name, future in opening.items():
        with reading(path, name):
            arrays[name] = future.result()
        if keys[name][0] == _REPLICAS:
            logger.warning("DiLoCo does not share %s. The first replica's is used.", name)
            arrays[name] = arrays[name][0]
    checkpoint = Checkpoint(path, _kind(leaves), notes, arrays, keys)
    if checkpoint.hf_convention:
        (marker,) = checkpoint.read(HF_CONVENTION)
        check_marker(marker, str(path))
    return checkpoint


def _weight_path(keys: list[str]) -> str | None:
    """DiLoCo's model is its outer parameters. Only the replicas have what is no parameter."""
    if keys[0] == _REPLICAS:
        return tree_path(keys[1:]) if keys[1] == "nnx_aux" else None
    return tree_path(keys)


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


def _kind(leaves: list[list[str]]) -> str:
    roots = {keys[0] for keys in leaves}
    if "base" in roots:
        return "Tunix RL"
    if _REPLICAS in roots:
        return "DiLoCo training state"
    if "opt_state" in roots:
        return "training state"
    return "parameters" if "params" in roots else "Tunix SFT"


def _custom_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Another writer may have put any JSON value there."""
    custom = metadata.get("custom_metadata")
    return custom if isinstance(custom, dict) else {}
