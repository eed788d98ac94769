"""A vision tower's tensors as transformers or MaxText stores them."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError, WeightsError
from maxtext_vllm.families import read_config
from maxtext_vllm.families.towers import TOWERS, read_tower
from maxtext_vllm.families.towers.common import TowerFamily
from maxtext_vllm.model.architecture import MlpConfig
from maxtext_vllm.model.vision.architecture import TowerConfig
from maxtext_vllm.model.vision.tower import TowerSource
from maxtext_vllm.source import Source
from maxtext_vllm.weights.export import writers
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.tower import KEPT, maxtext_shape, open_tower, tower_links

_FOLDED = "projector/pooled_norm/scale"  # MaxText's holds the 1 that transformers adds.


@dataclasses.dataclass(frozen=True)
class TowerExport:
    """`published` is the tower as config.json describes it. `dtype` is the one asked for."""

    family: TowerFamily
    published: TowerConfig
    source: TowerSource
    dtype: str | None = None

    @property
    def in_maxtext(self) -> bool:
        return self.family.in_maxtext(self.published)

    def _tensors(self, target: TowerConfig) -> Iterator[tuple[str, np.ndarray]]:
        shift = np.float32(self.source.config.output_norm.offset - target.output_norm.offset)
        for path, tensor in self.source.tensors():
            if path == _FOLDED and shift:
                tensor = np.asarray(tensor, np.float32) + shift
            yield path, np.asarray(tensor, self.dtype)

    def for_huggingface(self) -> Iterator[tuple[str, np.ndarray]]:
        return self._by_their_names(self.published)

    def _by_their_names(self, target: TowerConfig) -> Iterator[tuple[str, np.ndarray]]:
        links = tower_links(self.family, target)
        placed = ((links[path], tensor) for path, tensor in self._tensors(target))
        for name, tensor in writers.assembled(placed):
            yield self.family.prefix + name, tensor

    def for_maxtext(self) -> dict[str, np.ndarray]:
        target = self.family.as_maxtext_runs_it(self.published)
        return {
            self.family.maxtext_path(path): tensor.reshape(maxtext_shape(self.family, target, path))
            for path, tensor in self._tensors(target)
        }

    def keep_in(self, folder: Path) -> None:
        """Writes the tower, as it computes, beside a checkpoint that has only a decoder."""
        (folder / KEPT).parent.mkdir(exist_ok=True)
        config = self.source.config
        arithmetic = "transformers" if config == self.published else "maxtext"
        tensors = dict(self._by_their_names(config))
        writers.write_tensors(folder / KEPT, tensors, arithmetic=arithmetic)

    def maxtext_settings(self) -> dict[str, Any]:
        config = self.published
        assert isinstance(config.layer.mlp, MlpConfig)
        return {
            "use_multimodal": True,
            "hidden_size_for_vit": config.layer.embed_dim,
            "intermediate_size_for_vit": config.layer.mlp.width,
            "num_attention_heads_for_vit": config.attention.heads,
            "num_hidden_layers_for_vit": config.depth,
            "patch_size_for_vit": config.patch_size,
            **self.family.maxtext_settings(config),
        }


def open_export(
    values: Mapping[str, Any], files: ModelFiles, settings: Config, decoder: Source
) -> TowerExport | None:
    """Returns the tower that is to be written with this decoder, if it has one."""
    try:
        source = open_tower(values, files, settings, decoder)
    except (ConfigError, WeightsError) as error:
        raise type(error)(f"{error}\nFor the decoder alone, set use_multimodal=false.") from None
    if source is None:
        if settings.use_multimodal:
            raise ConfigError("use_multimodal is set, but these weights have no tower. Drop it.")
        return None
    published = read_tower(values, read_config(values))
    return TowerExport(TOWERS[values["model_type"]], published, source, settings.dtype)
