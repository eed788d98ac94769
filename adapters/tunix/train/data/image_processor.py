"""A model's own transformers processor, with a run's settings for it."""

import collections
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from maxtext_vllm.adapters.tunix.train import report
from maxtext_vllm.adapters.tunix.train.data.pictures import Picture
from maxtext_vllm.errors import ConfigError, suggest
from maxtext_vllm.model.vision.architecture import TowerConfig
from maxtext_vllm.model.vision.frames import Frame, frames_of
from maxtext_vllm.model.vision.image_table import Grid
from maxtext_vllm.weights.hub import ModelFiles, read_json

_OLD_SIZES = {"min_pixels", "max_pixels"}
_SIZES_IN_REPORT = 200


class Layout(NamedTuple):
    """The `text` that takes an image's place in a prompt. Its frames' tokens are each a `slot`."""

    text: str
    slot: int
    grids: list[Grid]


class ImageProcessor:
    """`options` replace the image processor's own settings, as they will in the run's files.

    `largest_image` is the family's, in tokens, where neither the tower nor the processor sets one.
    """

    def __init__(
        self, files: ModelFiles, tower: TowerConfig, options: Mapping[str, Any], largest_image: int
    ) -> None:
        from transformers import AutoProcessor

        self._tower = tower
        self._options = dict(options)
        self._layouts: dict[tuple[int, int], Layout] = {}
        try:
            self._processor: Any = AutoProcessor.from_pretrained(
                files.for_transformers(), token=files.token, trust_remote_code=False
            )
            own = self._processor.image_processor
        except Exception as error:  # Each processor has errors of its own.
            raise ConfigError(
                f"transformers cannot read the image processor of {str(files)!r}: {error}\nCopy "
                "the model's own preprocessor_config.json and processor_config.json there."
            ) from None
        self._check_options()
        try:
            self._processor.image_processor = own = own.from_dict(own.to_dict() | self._options)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"mm_processor_kwargs does not suit this model: {error}") from None
        self.chat_template = self._processor.chat_template
        self.marker: str = self._processor.image_token  # What the template writes for an image.
        self.longest_frame: int = tower.tile_tokens or getattr(
            own, "max_soft_tokens", largest_image
        )

    def _check_options(self) -> None:
        known = self._processor.image_processor.valid_kwargs.__annotations__
        fixed = self._processor.valid_processor_kwargs._defaults.get("images_kwargs", {})
        for name, value in self._options.items():
            if name not in known:
                raise ConfigError(
                    f"mm_processor_kwargs has {name!r}, which this model's image processor does "
                    f"not take. Drop it.{suggest(name, known)}"
                )
            if fixed.get(name, value) != value:
                raise ConfigError(
                    f"transformers does not read {name} from this model's files, so the run could "
                    "not keep it for serving. Drop it from mm_processor_kwargs."
                )

    def layout(self, picture: Picture, place: str) -> Layout:
        """Runs the processor once for each size of image, on which alone the layout depends."""
        if picture.size not in self._layouts:
            output, frames = self._process(picture, f"an image of {place}")
            grids = [frame.grid(self._tower.merge) for frame in frames]
            if (most := max(map(math.prod, grids))) > self.longest_frame:
                raise ConfigError(
                    f"An image of {place} gives {most} tokens at once, and there is room for "
                    f"{self.longest_frame}. Make it smaller, with mm_processor_kwargs."
                )
            ((slot, _),) = collections.Counter(output["input_ids"][0]).most_common(1)
            text = output["text_replacement_offsets"][0][0]["replacement"]
            self._layouts[picture.size] = Layout(text, slot, grids)
            if not len(self._layouts) % _SIZES_IN_REPORT:
                report.say(f"Counted the tokens of {len(self._layouts)} sizes of image.")
        return self._layouts[picture.size]

    def frames(self, picture: Picture) -> list[Frame]:
        return self._process(picture, str(picture.path))[1]

    def _process(self, picture: Picture, what: str) -> tuple[Any, list[Frame]]:
        given = {"text": [self.marker], "images": [[picture.open()]], "add_special_tokens": False}
        try:
            output = self._processor(**given, return_text_replacement_offsets=True)
        except Exception as error:
            raise ConfigError(
                f"The image processor does not take {what}: {error}\nCheck its size, and "
                "mm_processor_kwargs."
            ) from None
        names = (name for name in output if name.startswith(("pixel_", "image_")))
        return output, frames_of(self._tower, {name: _array(output[name]) for name in names})

    def write_options(self, folder: Path) -> None:
        """Puts the options in the copies of the processor's files that are in `folder`."""
        options = self._options
        if "size" in options:  # Qwen's older keys, if the files have them, would replace it.
            old = self._processor.image_processor.valid_kwargs.__annotations__.keys() & _OLD_SIZES
            options = dict.fromkeys(old) | options
        if options:
            _update(folder / "preprocessor_config.json", None, options)
            _update(folder / "processor_config.json", "image_processor", options)
        if tokens := self._options.get("max_soft_tokens"):  # vLLM reads Gemma 4's from there.
            _update(folder / "config.json", "vision_config", {"default_output_length": tokens})


def _update(path: Path, section: str | None, changes: Mapping[str, Any]) -> None:
    if path.is_file():
        values = read_json(path)
        (values.get(section, {}) if section else values).update(changes)
        path.write_text(json.dumps(values, indent=2) + "\n")


def _array(value: Any) -> np.ndarray:
    """Takes torch's tensors, alone or in lists. Llama 4's are in bfloat16, which NumPy lacks."""
    if isinstance(value, list):
        return np.array(list(map(_array, value)))
    is_narrow = str(getattr(value, "dtype", "")) == "torch.bfloat16"
    return np.asarray(value.float() if is_narrow else value)
