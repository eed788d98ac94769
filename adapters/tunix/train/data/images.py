"""Decides whether a run has images, and gives each row's to its messages or refuses them."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from maxtext_vllm.adapters.tunix.train.data.image_parts import (
    has_image_part,
    has_part_of,
    own_images,
    placeholders,
    with_pictures,
)
from maxtext_vllm.adapters.tunix.train.data.messages import Messages, column_named, texts_in
from maxtext_vllm.adapters.tunix.train.data.pictures import (
    USUAL_COLUMN,
    Origin,
    Picture,
    Source,
    cell_values,
    picture_of,
    source_of,
)
from maxtext_vllm.adapters.tunix.train.data.rows import PREPARED_ROWS, Split
from maxtext_vllm.adapters.tunix.train.data.vision import Vision
from maxtext_vllm.adapters.tunix.train.settings.common import Settings
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families.towers import tower_family
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.load import config_values

_AS_TEXT = "If a column named image is no input, set train_image_column=."


class Images:
    """`vision` is None in a run on text alone, and until `look_at` has been called."""

    def __init__(self, settings: Settings, config: Config, tokenizer: Any) -> None:
        self._settings = settings
        self._config = config
        self._tokenizer = tokenizer
        self._columns: dict[Origin, list[str]] = {}  # As each split spells its image column.
        self.vision: Vision | None = None

    def look_at(self, *splits: Split | None) -> None:
        """Takes images if a setting asks for them, or one of a split's first rows has one."""
        settings = self._settings
        keys = {
            "use_multimodal": self._config.use_multimodal,
            "mm_processor_kwargs": settings.mm_processor_kwargs,
            "train_image_column": settings.train_image_column not in (None, USUAL_COLUMN),
            "eval_image_column": settings.eval_image_column not in (None, USUAL_COLUMN),
        }
        asked = [f"{key} is set" for key, is_set in keys.items() if is_set]
        distinct = list({id(each.rows): each for each in splits if each}.values())
        places = [self._first_image(each, None if asked else PREPARED_ROWS) for each in distinct]
        if not (reasons := [f"{place} has an image" for place in places if place] + asked):
            return
        self._require_allowed(reasons[0])
        self.vision = Vision(self._config, settings.mm_processor_kwargs, reasons[0])
        for split, place in zip(distinct, places, strict=True):
            if place is None and split.origin.column:
                raise ConfigError(
                    f"{reasons[0]}, but {split.title} has no image in a column named "
                    f"{split.origin.column}. Name its column as train_image_column or "
                    "eval_image_column, or leave that key empty if it has none."
                )
        if not (settings.chat_template or settings.chat_template_path):
            own = self.vision.processor.chat_template
            self._tokenizer.chat_template = own or self._tokenizer.chat_template

    def _first_image(self, split: Split, most: int | None) -> str | None:
        """Returns the place of the first row with an image, among the file's first `most`."""
        for index, columns in enumerate(itertools.islice(split.rows, most)):
            if not isinstance(columns, dict):
                continue
            names = split.origin.columns_in(columns, place := split.place(index))
            if _has_image(names, _chats_with_media(columns)):
                self._columns.setdefault(split.origin, []).extend(names)
                return place
        return None

    def with_column(self, columns: dict[str, Any], origin: Origin) -> dict[str, Any]:
        """Returns a row with its image column, which one that has no image may leave out."""
        names = self._columns.get(origin)
        return dict.fromkeys(names) | columns if names else columns

    def _require_allowed(self, reason: str) -> None:
        if self._config.use_multimodal is False:
            raise ConfigError(f"{reason}, but use_multimodal is false. Set it to true. {_AS_TEXT}")
        if who := self._settings.without_images:
            raise ConfigError(f"{reason}, and {who} takes no images. {_AS_TEXT}")

    def sources(self, columns: dict[str, Any], origin: Origin, place: str) -> list[Source]:
        """Returns the images of a row's column, unread. It raises if the run takes none."""
        return self._sources(columns, _chats_with_media(columns), origin, place)

    def _sources(
        self, columns: dict[str, Any], chats: list[Any], origin: Origin, place: str
    ) -> list[Source]:
        _refuse_other_media(columns, chats, place)
        names = origin.columns_in(columns, place)
        if self.vision is None:
            if _has_image(names, chats):
                self._require_allowed(f"{place} has an image")
                raise ConfigError(
                    f"{place} has an image, and the first rows have none. Set use_multimodal=true. "
                    f"{_AS_TEXT}"
                )
            return []
        if len(names) > 1:
            raise ConfigError(f"{place} has images in both {' and '.join(names)}. Keep one.")
        cells = (cell_values(columns[name]) for name in names)
        return [source_of(value, origin, place) for value in itertools.chain(*cells)]

    def count(self, columns: dict[str, Any], origin: Origin, place: str) -> int:
        """Returns how many images a row has. It raises unless each is there, but decodes none."""
        chats = _chats_with_media(columns)
        found = self._sources(columns, chats, origin, place)
        own = itertools.chain(*map(own_images, chats))
        return len(found + [source_of(value, origin, place) for value in own])

    def pictures(self, columns: dict[str, Any], origin: Origin, place: str) -> list[Picture]:
        return [picture_of(each, place) for each in self.sources(columns, origin, place)]

    def placed(
        self, messages: Messages, pictures: Sequence[Picture], origin: Origin, place: str
    ) -> Messages:
        """Returns the messages as the chat template is to get them."""

        def read(value: Any) -> Picture:
            return picture_of(source_of(value, origin, place), place)

        placeholder = self._settings.image_placeholder
        if self.vision:
            return with_pictures(messages, pictures, read, placeholder, place)
        mark = placeholders(placeholder).search("".join(texts_in(messages)))
        if mark and self._could_take_images:
            raise ConfigError(
                f"{place} has {mark[0]} in its text, and no image. Name the images' column as "
                "train_image_column. If that is only text, set train_image_column=."
            )
        return messages

    @functools.cached_property
    def _could_take_images(self) -> bool:
        config = self._config
        if config.use_multimodal is False or not self._settings.train_image_column:
            return False
        files = ModelFiles(config.source, token=config.token)
        return tower_family(config_values(files, config)) is not None


def _chats_with_media(columns: dict[str, Any]) -> list[Any]:
    """Returns the values that are worth parsing for parts other than text."""
    written = ((v, str(v)) for v in columns.values() if isinstance(v, list | str))
    return [v for v, text in written if "image" in text or "video" in text or "audio" in text]


def _refuse_other_media(columns: dict[str, Any], chats: list[Any], place: str) -> None:
    """A chat template would drop such a part, and leave such a placeholder as text."""
    for medium in ("video", "audio") if chats else ():
        has_column = any(column_named(columns, name, place) for name in (medium, f"{medium}s"))
        if any(has_part_of(medium, v) or (has_column and f"<{medium}>" in str(v)) for v in chats):
            raise ConfigError(
                f"{place} has {medium}. Only texts and images are trained on. Leave it out."
            )


def _has_image(image_columns: Sequence[str], chats: list[Any]) -> bool:
    return bool(image_columns) or any(map(has_image_part, chats))
