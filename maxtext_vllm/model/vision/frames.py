"""Cuts what transformers' image processors give into frames of patches, on the host.

A frame is a tile, a whole image, or a moment of a video: patches that see each other and no others.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from maxtext_vllm.errors import ConfigError
from maxtext_vllm.model.vision.architecture import TowerConfig

type Fields = Mapping[str, np.ndarray]
"""A processor's output for one image or video, by transformers' names or by vLLM's."""


class Frame(NamedTuple):
    """`pixels` has a patch in each place of its leading axes. It is a view, so this costs little.

    A class token has no pixels, and stands in the row below the last.
    """

    pixels: Float[np.ndarray, "..."]
    places: Int[np.ndarray, "patches 2"]  # Each one's row and column.
    shape: tuple[int, int]

    def grid(self, merge: int) -> tuple[int, int]:
        """Returns how many rows and columns of tokens it gives."""
        return self.shape[0] // merge, self.shape[1] // merge

    def squares(self, merge: int) -> Int[np.ndarray, "tokens members"]:
        """Returns the patches of each token. Both go row by row."""
        (rows, columns), (within_rows, within_columns) = np.divmod(self.places.T, merge)
        order = np.lexsort((within_columns, within_rows, columns, rows))
        return order[: self.shape[0] * self.shape[1]].reshape(-1, merge**2)


def frames_of(config: TowerConfig, fields: Fields) -> list[Frame]:
    """Returns the frames of one image or video. Raises unless the tower can take them."""
    if config.kind == "qwen3_vl":
        frames = _qwen_frames(config, fields)
    elif config.kind == "gemma4":
        frames = [_gemma4_frame(config, fields)]
    else:
        frames = _tiles(config, fields)
    if uneven := [f.shape for f in frames if any(side % config.merge for side in f.shape)]:
        raise _misfit(f"{uneven[0]} patches, whose sides must be multiples of {config.merge}")
    return frames


def _misfit(what: str) -> ConfigError:
    return ConfigError(
        f"The image processor gave {what}. Leave its settings as the model's own files have them."
    )


def _places(height: int, width: int) -> np.ndarray:
    return np.indices((height, width), np.int32).reshape(2, -1).T


def _tiles(config: TowerConfig, fields: Fields) -> list[Frame]:
    pixels = fields["pixel_values"]
    side, size = config.side, config.patch_size
    unmasked = "pixel_attention_mask" not in fields or fields["pixel_attention_mask"].all()
    if not unmasked or (pixels.shape[-2] // size, pixels.shape[-1] // size) != (side, side):
        raise _misfit(f"a tile that is not the tower's whole square of {side * size} pixels")
    tiles = pixels[..., : side * size, : side * size].reshape(-1, 3, side, size, side, size)
    places = _places(side, side)
    if config.kind == "llama4":
        places = np.append(places, np.array([[side, 0]], np.int32), axis=0)
    axes = (1, 3, 0, 2, 4) if config.kind == "llama4" else (1, 3, 2, 4, 0)
    return [Frame(tile.transpose(axes), places, (side, side)) for tile in tiles]


def _qwen_frames(config: TowerConfig, fields: Fields) -> list[Frame]:
    video = "video_grid_thw" in fields
    pixels = fields["pixel_values_videos" if video else "pixel_values"]
    count, height, width = map(int, fields["video_grid_thw" if video else "image_grid_thw"].ravel())
    *patch, channels = config.patch_shape
    merge = config.merge
    if pixels.size != count * height * width * np.prod(config.patch_shape):
        raise _misfit("patches of another size than the tower's")
    if height % merge or width % merge:
        return [Frame(pixels, _places(height, width), (height, width))]  # It will be refused.
    squares = _places(height, width).reshape(height // merge, merge, width // merge, merge, 2)
    places = squares.swapaxes(1, 2).reshape(-1, 2)
    moments = np.moveaxis(pixels.reshape(count, -1, channels, *patch), 2, -1)
    return [Frame(moment, places, (height, width)) for moment in moments]


def _gemma4_frame(config: TowerConfig, fields: Fields) -> Frame:
    """The processor pads the patches, and gives each one's column and row, or -1."""
    name = "pixel_position_ids" if "pixel_position_ids" in fields else "image_position_ids"
    places = fields[name].reshape(-1, 2)[:, ::-1].astype(np.int32)
    pixels = fields["pixel_values"].reshape(len(places), -1)
    count = int((places[:, 0] >= 0).sum())
    height, width = (int(side) for side in places.max(axis=0) + 1)
    if pixels.shape[1:] != config.patch_shape or max(height, width) > config.side:
        raise _misfit("patches of another size than the tower's, or more than it has positions for")
    return Frame(pixels[:count], places[:count], (height, width))
