"""Opens a vision tower's weights: Hugging Face's, MaxText's, or those that a run has kept."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from maxtext_vllm.config import Config
from maxtext_vllm.errors import WeightsError
from maxtext_vllm.families import read_config
from maxtext_vllm.families.common.quantization import read_scheme
from maxtext_vllm.families.towers import read_tower, tower_family
from maxtext_vllm.families.towers.common import TowerFamily
from maxtext_vllm.model.vision.architecture import TowerConfig
from maxtext_vllm.model.vision.tower import TowerSource, tower_shapes
from maxtext_vllm.source import Source
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.huggingface.quantized import with_quantized
from maxtext_vllm.weights.huggingface.tables import Link
from maxtext_vllm.weights.huggingface.tensor_files import Stored, list_tensors, tensors_in
from maxtext_vllm.weights.load import checkpoint_path
from maxtext_vllm.weights.lora.adapter import (
    Adapter,
    Magnitudes,
    Merged,
    TowerChange,
    rescaled,
    updated,
)
from maxtext_vllm.weights.matching import require_match
from maxtext_vllm.weights.maxtext.orbax_files import Checkpoint, open_checkpoint
from maxtext_vllm.weights.maxtext.orbax_folders import folder_with_config
from maxtext_vllm.weights.random_weights import random_tensors

KEPT = "tower/model.safetensors"
"""Where a run keeps its frozen tower, beside its config.json, under transformers' names."""


def tower_links(family: TowerFamily, config: TowerConfig) -> dict[str, Link]:
    return {path: Link(shape, *family.link(path)) for path, shape in tower_shapes(config).items()}


class HuggingFaceTower:
    def __init__(
        self, family: TowerFamily, config: TowerConfig, tensors: Mapping[str, Stored], where: object
    ) -> None:
        self.config = config
        self._links = tower_links(family, config)
        self._stored = _own_tensors(family, tensors)
        expected = {link.name: link.their_shape for link in self._links.values()}
        found = {name: stored.shape for name, stored in self._stored.items()}
        require_match(found, expected, f"The vision tower in {where}")

    def tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        for path, link in self._links.items():
            yield path, link.view(self._stored[link.name].read())


def _own_tensors[T](family: TowerFamily, tensors: Mapping[str, T]) -> dict[str, T]:
    """Returns the tower's among a model's tensors, by the names in its table."""
    roots = {name.partition(".")[0] for name, _ in family.tensors.values()}
    named = {family.usual_name(name): each for name, each in tensors.items()}
    return {
        name: each
        for name, each in named.items()
        if name.partition(".")[0] in roots and not re.fullmatch(family.unread_tensors, name)
    }


class MaxTextTower:
    def __init__(self, family: TowerFamily, config: TowerConfig, checkpoint: Checkpoint) -> None:
        self.config = family.as_maxtext_runs_it(config)
        self._checkpoint = checkpoint
        self._shapes = tower_shapes(config)
        self._paths = {path: family.maxtext_path(path) for path in self._shapes}
        expected = {name: maxtext_shape(family, config, path) for path, name in self._paths.items()}
        require_match(checkpoint.shapes, expected, f"The vision tower in {checkpoint.path}")

    def tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        for path, name in self._paths.items():
            yield path, self._checkpoint.read(name)[0].reshape(self._shapes[path])


def maxtext_shape(family: TowerFamily, config: TowerConfig, path: str) -> tuple[int, ...]:
    shape = tower_shapes(config)[path]
    return (1, *shape) if path in family.maxtext_leading_axis else shape


@dataclasses.dataclass(frozen=True)
class RandomTower:
    config: TowerConfig

    def tensors(self) -> Iterator[tuple[str, Any]]:
        for path, tensor in random_tensors(tower_shapes(self.config), jnp.dtype(jnp.bfloat16)):
            bound = {"_min": -math.inf, "_max": math.inf}.get(path[-4:])
            yield path, tensor if bound is None else np.full(1, bound, np.float32)


class _MergedTower:
    """A tower with an adapter's changes to it. Its kernels are the same in either convention."""

    def __init__(
        self, family: TowerFamily, base: TowerSource, adapter: Adapter, published: TowerConfig
    ) -> None:
        self.config = base.config
        self._base = base
        self._links = tower_links(family, base.config)
        self._changes = _own_tensors(family, adapter.tower)
        shapes = {link.name: link.their_shape for link in self._links.values()}
        for name, change in self._changes.items():
            if not _fits(change, shapes.get(name)):
                raise WeightsError(
                    f"{adapter.location} changes {name}, by no LoRA of a linear layer and no "
                    "tensor of its shape. Merge it with PEFT's merge_and_unload, or set "
                    "use_multimodal=false."
                )
            if change.saved is not None and base.config.output_norm != published.output_norm:
                raise WeightsError(
                    f"{adapter.location} replaces {name}, and MaxText's form of this tower differs "
                    "from transformers'. Name the Hugging Face model as the base."
                )

    def tensors(self) -> Iterator[tuple[str, Any]]:
        for path, tensor in self._base.tensors():
            link = self._links[path]
            change = self._changes.get(link.name)
            yield path, _changed(tensor, link, change) if change else tensor


def _fits(change: TowerChange, shape: tuple[int, ...] | None) -> bool:
    saved, update, lengths = change
    shapes = [] if saved is None else [saved.shape]
    if update:
        shapes.append((update.b.shape[1], len(update.a)))
        shapes += [] if lengths is None else [(len(lengths), len(update.a))]
    return set(shapes) == {shape}


def _changed(tensor: Any, link: Link, change: TowerChange) -> Any:
    saved, update, lengths = change
    if saved is not None:
        tensor = link.view(saved)
    if not update:
        return tensor
    theirs = np.ones(link.their_shape, np.float32)  # The weight may be only a part of this.
    link.view(theirs)[...] = tensor
    kernel = updated(theirs.T, update)
    if lengths is not None:
        kernel = rescaled(kernel, update, Magnitudes(np.arange(len(lengths)), lengths))
    return link.view(np.ascontiguousarray(kernel.T))


def open_tower(
    values: Mapping[str, Any], files: ModelFiles, settings: Config, decoder: Source | None = None
) -> TowerSource | None:
    """Returns the tower that goes with the weights that `open_weights` gives, if there is one.

    Given those as `decoder`, it has the adapters that are merged into them.
    """
    if (family := tower_family(values)) is None or settings.use_multimodal is False:
        return None
    tower = _open_base(family, values, files, settings)
    while tower and isinstance(decoder, Merged):
        if decoder.adapter.tower:
            published = read_tower(values, read_config(values))
            tower = _MergedTower(family, tower, decoder.adapter, published)
        decoder = decoder.base
    return tower


def _open_base(
    family: TowerFamily, values: Mapping[str, Any], files: ModelFiles, settings: Config
) -> TowerSource | None:
    def config() -> TowerConfig:
        return read_tower(values, read_config(values))

    if (path := checkpoint_path(files, settings)) is None:
        if settings.load_format == "dummy":
            return RandomTower(config())
        tensors = with_quantized(list_tensors(files), read_scheme(values))
        has_one = _own_tensors(family, tensors)
        return HuggingFaceTower(family, config(), tensors, files) if has_one else None
    if (checkpoint := open_checkpoint(path, of_tower=True)).arrays:
        return MaxTextTower(family, config(), checkpoint)
    if (run := folder_with_config(Path(path).expanduser())) and (kept := Path(run, KEPT)).is_file():
        tensors = tensors_in(kept)
        with safetensors.safe_open(kept, "numpy") as file:
            as_maxtext = (file.metadata() or {}).get("arithmetic") == "maxtext"
        kept_config = family.as_maxtext_runs_it(config()) if as_maxtext else config()
        return HuggingFaceTower(family, kept_config, tensors, kept)
    return None
