"""Reads images in the forms that datasets hold them. None is fetched, and none stays in memory."""

import base64
import binascii
import dataclasses
import functools
import hashlib
import io
import os
import tempfile
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any, NamedTuple

from PIL import ExifTags, Image, ImageOps

from maxtext_vllm.adapters.tunix.train.data.messages import column_named, unpacked
from maxtext_vllm.errors import ConfigError

USUAL_COLUMN = "image"  # MaxText's default, which also finds `images`.

type Source = Path | bytes | Image.Image


class Origin(NamedTuple):
    """A split's image column, if it may have one, and the folders that its files are in."""

    column: str | None = USUAL_COLUMN
    folders: tuple[Path, ...] = ()

    def columns_in(self, columns: dict[str, Any], place: str) -> list[str]:
        """Returns the names of a row's image columns that have a value."""
        wanted = (USUAL_COLUMN, "images") if self.column == USUAL_COLUMN else (self.column,)
        names = (column_named(columns, name, place) for name in wanted if name)
        return [name for name in names if name and cell_values(columns[name])]


@dataclasses.dataclass(frozen=True)
class Picture:
    """An image's file. Two are equal if their bytes are."""

    digest: str
    path: Path = dataclasses.field(compare=False, repr=False)
    size: tuple[int, int] = dataclasses.field(compare=False, repr=False)
    as_stored: bool = dataclasses.field(compare=False, repr=False)  # Upright, and in RGB.

    def open(self) -> Image.Image:
        """Puts off decoding where it can: most reward functions never look at what they get."""
        data = self.path.read_bytes() if self.path.is_file() else b""
        if hashlib.sha256(data).hexdigest() != self.digest:
            raise ConfigError(f"{self.path} has changed since the run read it. Put it back.")
        image = Image.open(io.BytesIO(data))
        return image if self.as_stored else _upright(image)


def cell_values(cell: Any) -> list[Any]:
    """Returns each image of a cell. A CSV file writes none as an empty text."""
    cell = unpacked(cell)
    values = cell if isinstance(cell, list) else [cell]
    return [each for each in values if each is not None and each != ""]


def source_of(value: Any, origin: Origin, place: str) -> Source:
    """Returns an image's file or its bytes, and raises unless there is one."""
    if isinstance(value, dict):
        value = next(
            (value[key] for key in ("bytes", "path", "url", "image") if value.get(key)), value
        )
    if isinstance(value, bytes | Image.Image):
        return value
    if not isinstance(value, str):
        raise ConfigError(
            f"An image of {place} is {value!r:.80}. It must be a file's path, a data: address, or "
            "an object with its bytes. If that column has no images, set train_image_column=."
        )
    value = value.strip()
    if value.startswith("data:"):
        try:
            return base64.b64decode(value.partition(";base64,")[2])
        except binascii.Error as error:
            raise ConfigError(f"A data: address in {place} is not base64: {error}.") from None
    if value.startswith("file://"):
        value = urllib.request.url2pathname(urllib.parse.urlparse(value).path)
    elif "://" in value:
        raise ConfigError(
            f"An image of {place} is at an address, and none is fetched. Download it, and give "
            "its path."
        )
    return _file(value, origin.folders, place)


def _file(name: str, folders: tuple[Path, ...], place: str) -> Path:
    for spelling in name, name.replace("\\", "/"):  # The second for a file from Windows.
        path = Path(os.path.expanduser(spelling))
        tried = [path] if path.is_absolute() else [folder / path for folder in folders]
        found = {each.resolve() for each in tried if os.path.isfile(each)}
        if len(found) > 1:
            raise ConfigError(
                f"{name!r}, an image of {place}, is beside several of the data files. Give its "
                "full path."
            )
        if found:
            return found.pop()
    start = f", or its path from {folders[0]}" if folders else ""
    raise ConfigError(
        f"Found no file {name!r:.200}, an image of {place}. Give its full path{start}. If that "
        "column has no images, set train_image_column=."
    )


def picture_of(source: Source, place: str) -> Picture:
    """Raises unless the whole image can be read. One that has no file gets a temporary one."""
    what = f"{source}, an image of {place}" if isinstance(source, Path) else f"an image of {place}"
    try:
        if isinstance(source, Image.Image):
            _upright(source).save(buffer := io.BytesIO(), "PNG")
            source = buffer.getvalue()
        data = source if isinstance(source, bytes) else source.read_bytes()
        stored = Image.open(io.BytesIO(data))
        size = _upright(stored).size
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        reason = "it is no image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise ConfigError(f"Cannot read {what}: {reason}. Save it as PNG or JPEG.") from None
    digest = hashlib.sha256(data).hexdigest()
    path = source if isinstance(source, Path) else Path(_spool().name, digest)
    if not path.exists():
        path.write_bytes(data)
    is_turned = stored.getexif().get(ExifTags.Base.Orientation, 1) != 1
    return Picture(digest, path, size, as_stored=stored.mode == "RGB" and not is_turned)


@functools.cache
def _spool() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="maxtext-vllm-images-")


def _upright(image: Image.Image) -> Image.Image:
    """Returns the pixels that transformers' `load_image` gives."""
    return ImageOps.exif_transpose(image).convert("RGB")


def opened(value: Any) -> Any:
    """Returns a reward function's argument with a PIL image in the place of each picture."""
    if isinstance(value, Picture):
        return value.open()
    if type(value) is dict:
        return {key: opened(each) for key, each in value.items()}
    return list(map(opened, value)) if type(value) is list else value
