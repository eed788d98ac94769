"""What a run with images has beside its decoder: the processor, the frozen tower, and the ids."""

import functools
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from maxtext_vllm.adapters.tunix.train.data.image_processor import ImageProcessor
from maxtext_vllm.adapters.tunix.train.data.pictures import Picture
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families.towers import tower_family
from maxtext_vllm.model.vision.image_table import ImageTable
from maxtext_vllm.runtime.media.host_encoder import HostEncoder
from maxtext_vllm.utils import host
from maxtext_vllm.weights.export.towers import open_export
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.load import companion_files, config_values, open_weights

_SHARE_OF_MEMORY = 8  # The tower's output may fill one part in so many of the host's.


class Vision:
    """`reason` says why the run needs it. No weight is read until `load`."""

    _encoder: HostEncoder

    def __init__(self, config: Config, options: dict[str, Any], reason: str) -> None:
        self._config = config
        files = ModelFiles(config.source, token=config.token)
        values = config_values(files, config)
        tower = None
        if family := tower_family(values):
            decoder = open_weights(values, files, config)
            own = config.model_copy(update={"dtype": None, "use_multimodal": None})
            tower = open_export(values, files, own, decoder)
        if tower is None or family is None:
            raise ConfigError(
                f"{reason}, but {files} has no vision tower that can be run. Choose a vision "
                "model. If a column named image is no input, set train_image_column=."
            )
        self._tower = tower
        described = tower.source.config
        self.processor = ImageProcessor(
            companion_files(files, config), described, options, family.largest_image
        )
        sizes = self.processor.longest_frame, host.memory()[0] // _SHARE_OF_MEMORY
        self.table = ImageTable(described.media, decoder.config.vocab.size, *sizes)

    def ids(
        self, encode: Callable[[str], list[int]], text: str, pictures: Sequence[Picture], place: str
    ) -> list[int]:
        """Returns the processor's ids for a text, but with the table's for the images."""
        marker = self.processor.marker
        first, *rest = text.split(marker)
        if len(rest) != len(pictures):
            raise ConfigError(
                f"{place} has {len(pictures)} image(s), and its text has {marker} {len(rest)} "
                "time(s). Check that the chat template writes one for each, and that the row's "
                "own words have none."
            )
        layouts = [self.processor.layout(picture, place) for picture in pictures]
        whole = first + "".join(
            each.text + after for each, after in zip(layouts, rest, strict=True)
        )
        ids = np.array(encode(whole))
        if pictures:
            own = np.concatenate(
                [
                    self.table.add(picture, layout.grids, functools.partial(self._encode, picture))
                    for picture, layout in zip(pictures, layouts, strict=True)
                ]
            )
            slots = ids == layouts[0].slot
            if slots.sum() != len(own):
                raise ConfigError(
                    f"{place} has {slots.sum()} places for images that give {len(own)} tokens. "
                    "Use the model's own tokenizer, and check mm_processor_kwargs."
                )
            ids[slots] = own
        return list(ids.tolist())

    def load(self, mesh: jax.sharding.Mesh) -> None:
        arguments = mesh.local_devices[0], self._config, self.table.longest_frame
        self._encoder = HostEncoder(self._tower.source, *arguments)

    def _encode(self, picture: Picture) -> np.ndarray:
        return self._encoder(self.processor.frames(picture))

    def digest(self) -> str:
        """Returns a digest of the tower's weights."""
        total = 0
        for _, tensor in self._tower.source.tensors():
            total = zlib.crc32(np.ascontiguousarray(tensor, np.float32).data, total)
        return f"{total:08x}"

    def keep_in(self, folder: Path) -> None:
        """Adds what serving needs to a folder that has the model's other files."""
        self._tower.keep_in(folder)
        self.processor.write_options(folder)
