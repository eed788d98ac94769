"""Gives an image the pixels that transformers' `load_image` gives it."""

import io
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from vllm.multimodal.media import MediaWithBytes

from maxtext_vllm.adapters.vllm.media.files import MediaFiles, check_size
from maxtext_vllm.adapters.vllm.options import refuse

# In each, the header's size is the size that is decoded. Pillow opens an MPO as a JPEG.
FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "AVIF"


class ImageFiles(MediaFiles[Image.Image]):
    """Reads only the header, so that requests which wait for the processor hold no pixels."""

    kind = "image"

    def load_bytes(self, data: bytes) -> Image.Image:
        try:
            return Image.open(io.BytesIO(data), formats=FORMATS)
        except UnidentifiedImageError:
            refuse("image", f"is damaged, or is none of {', '.join(FORMATS)}. Convert it to one")
        except Image.DecompressionBombError:
            refuse("image", "has more pixels than Pillow decodes. Scale it down")
        except Exception as error:  # Pillow's readers raise errors of many types.
            refuse("image", _damaged(error))


def checked_images(given: Any) -> list[Image.Image]:
    """Returns a prompt's images, which may be yet to be decoded."""
    is_batch = isinstance(given, list | tuple) or (isinstance(given, np.ndarray) and given.ndim > 3)
    return [_checked(each) for each in (given if is_batch else [given])]


def _checked(given: Any) -> Image.Image:
    image = given.media if isinstance(given, MediaWithBytes) else given
    if image is None:
        refuse("image", "is missing. Send it each time: no uuid or file_id can stand for it")
    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,):
        image = Image.fromarray(image)
    if not isinstance(image, Image.Image):
        kinds = "a PIL image or a uint8 array [height, width, 3]"
        refuse("image", f"must be {kinds}, not this {type(image).__name__}")
    check_size("image", *image.size)
    return image


def as_rgb(image: Image.Image) -> Image.Image:
    """Returns upright pixels, and nothing else.

    vLLM would take an id in the EXIF data for the image's hash, and would put alpha on white.
    """
    try:
        upright = ImageOps.exif_transpose(image).convert("RGB")
    except MemoryError:
        raise
    except Exception as error:
        refuse("image", _damaged(error))
    upright.info = {}
    return upright


def _damaged(error: Exception) -> str:
    return f"is damaged or cut short ({str(error)[:200]}). Send the whole file"
