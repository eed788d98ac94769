"""Reads an Orbax checkpoint's arrays one at a time.

Arrays are opened with TensorStore, which Orbax writes with. A restore through Orbax would hold
the whole tree at once, and wants the devices that the checkpoint was saved on.
"""

import dataclasses
import functools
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

from maxtext_vllm.format_version import check_marker, check_version
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.model.transformer import HF_CONVENTION
from maxtext_vllm.utils import host
from maxtext_vllm.utils.lazy_tensor import (
    Box,
    LazyTensor,
    box_shape,
    overlap,
    relative_to,
    span_of,
    whole_box,
)
from maxtext_vllm.utils.versions import warn_if_untested
from maxtext_vllm.weights.maxtext.orbax_folders import (
    find_item,
    reading,
    step_metadata,
    step_number,
)
from maxtext_vllm.weights.maxtext.origin import Origin
from maxtext_vllm.weights.maxtext.stacking import Stack, match_tree, tree_path

logger = logging.getLogger(__name__)

_REPLICAS = "inner_state"  # DiLoCo's. Each array in it leads with an axis of replicas.
_READ_BYTES = 64 << 20


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """An open Orbax checkpoint.

    `arrays` and `keys` are by path in MaxText's tree, and hold the model's weights alone.
    """

    path: epath.Path
    kind: str
    notes: dict[str, Any]
    arrays: dict[str, ts.TensorStore]
    keys: dict[str, list[str]]
    origin: Origin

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
        """Returns where each of the model's weights lies. Raises unless the whole tree fits."""
        bias_is_param = any(
            keys[:2] == ["params", "params"] and keys[-2:] == ["gate", "bias"]
            for keys in self.keys.values()
        )
        return match_tree(
            config, self.shapes, str(self.path), scan_axis=scan_axis, bias_is_param=bias_is_param
        )

    def read(self, name: str, axes: tuple[int, ...] = ()) -> list[np.ndarray]:
        """Returns an array's slices along `axes` as separate buffers, to be freed one by one."""
        if not axes:
            with reading(self.path, name):
                return [self.arrays[name].read().result()]
        everything = whole_box(self._layer_shape(name, axes))
        return [layer for (layer,) in self._read_boxes(name, axes, [everything])]

    def lazy_layers(self, name: str, axes: tuple[int, ...]) -> list[LazyTensor]:
        """Returns `read`'s slices lazily. The first one asked for some boxes reads them for all."""
        read_ahead: dict[tuple[Box, ...], dict[int, list[np.ndarray]]] = {}

        def read(layer: int, boxes: Sequence[Box]) -> list[np.ndarray]:
            key = tuple(boxes)
            if layer not in read_ahead.get(key, ()):
                read_ahead[key] = dict(enumerate(self._read_boxes(name, axes, boxes)))
            return read_ahead[key].pop(layer)

        shape = self._layer_shape(name, axes)
        count = math.prod(self.arrays[name].shape[axis] for axis in axes)
        return [LazyTensor(shape, functools.partial(read, layer)) for layer in range(count)]

    def _layer_shape(self, name: str, axes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(size for axis, size in enumerate(self.arrays[name].shape) if axis not in axes)

    def _read_boxes(
        self, name: str, axes: tuple[int, ...], boxes: Sequence[Box]
    ) -> list[list[np.ndarray]]:
        """Reads each box of each slice along `axes`, and skips chunks that hold none of them."""
        array = self.arrays[name]
        others = [axis for axis in range(array.ndim) if axis not in axes]
        layers = {
            index: [np.empty(box_shape(box), array.dtype.numpy_dtype) for box in boxes]
            for index in np.ndindex(*(array.shape[axis] for axis in axes))
        }
        for region in _regions(array):
            within = tuple(region[axis] for axis in others)
            overlaps = {i: overlap(box, within) for i, box in enumerate(boxes)}
            wanted = {i: part for i, part in overlaps.items() if part is not None}
            if not wanted:
                continue
            span = span_of(list(wanted.values()))
            narrowed = dict(enumerate(region)) | dict(zip(others, span, strict=True))
            with reading(self.path, name):
                block = array[tuple(narrowed.values())].read().result().transpose(*axes, *others)
            for index in np.ndindex(block.shape[: len(axes)]):
                pairs = zip(axes, index, strict=True)
                shards = layers[tuple(region[axis].start + i for axis, i in pairs)]
                for i, part in wanted.items():
                    shards[i][relative_to(part, boxes[i])] = block[index][relative_to(part, span)]
            host.return_freed_memory()
        return list(layers.values())


def _regions(array: ts.TensorStore) -> Iterator[tuple[slice, ...]]:
    """Cuts an array into blocks of whole chunks, so that each is decompressed only once.

    A chunk spans many layers.
    """
    block = list(array.chunk_layout.read_chunk.shape or array.shape)
    for axis in reversed(range(len(block))):
        repeats = max(1, _READ_BYTES // (math.prod(block) * array.dtype.numpy_dtype.itemsize))
        block[axis] = min(array.shape[axis], block[axis] * repeats)
    edges = (
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(array.shape, block, strict=True)
    )
    return itertools.product(*edges)


def open_checkpoint(location: str | os.PathLike[str], *, of_tower: bool = False) -> Checkpoint:
    """Opens a checkpoint's decoder, or else its vision tower, without reading any weights.

    `location` is an item, step or run folder.
    """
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
    keys = {name: leaf for leaf in leaves if (name := _weight_path(leaf, of_tower))}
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
            logger.info("DiLoCo does not share %s. The first replica's is used.", name)
            arrays[name] = arrays[name][0]
    with reading(path, "_sharding"):
        file = path / "_sharding"
        shardings = json.loads(file.read_text()) if file.exists() else {}
        origin = Origin.of_checkpoint(shardings, {leaf[0] for leaf in leaves})
    checkpoint = Checkpoint(path, _kind(leaves), notes, arrays, keys, origin)
    if checkpoint.hf_convention:
        (marker,) = checkpoint.read(HF_CONVENTION)
        check_marker(marker, str(path))
    return checkpoint


def _weight_path(keys: list[str], of_tower: bool) -> str | None:
    """Returns a leaf's path in the model, or None if it is not one of the model's weights.

    DiLoCo's model is its outer parameters. Only the replicas have what is no parameter.
    """
    if keys[0] == _REPLICAS:
        return tree_path(keys[1:], of_tower=of_tower) if keys[1] == "nnx_aux" else None
    return tree_path(keys, of_tower=of_tower)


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
    """Returns the custom metadata if it is a dict. Another writer may put any JSON value there."""
    custom = metadata.get("custom_metadata")
    return custom if isinstance(custom, dict) else {}
