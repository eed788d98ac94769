"""Puts a row's images in its messages, as the parts that a processor's chat template takes."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from maxtext_vllm.adapters.tunix.train.data.messages import Messages, as_messages, without_nulls
from maxtext_vllm.adapters.tunix.train.data.pictures import Picture
from maxtext_vllm.errors import ConfigError

type Part = dict[str, Any]

_IMAGE_TYPES = "image", "image_url", "input_image"
_OWN_IMAGE = "image", "image_url", "url", "path"  # Where a part may hold its image itself.
_PLACEHOLDER = "<image>"  # LLaVA's and verl's.
_UNTYPED = "image", "image_url", "video", "audio"  # Qwen's templates know a part by its key.


def _parts_in(messages: Messages) -> Iterator[Part]:
    contents = (each["content"] for each in messages if isinstance(each["content"], list))
    return (part for content in contents for part in content if isinstance(part, dict))


def _type_of(part: Part) -> str:
    return str(part.get("type") or next((key for key in _UNTYPED if part.get(key)), ""))


def has_image_part(value: Any) -> bool:
    return any(_type_of(part) in _IMAGE_TYPES for part in _parts_in(as_messages(value) or []))


def has_part_of(medium: str, value: Any) -> bool:
    return any(medium in _type_of(part) for part in _parts_in(as_messages(value) or []))


def own_images(value: Any) -> Iterator[Any]:
    """Yields the images that the parts of messages hold themselves."""
    for part in _parts_in(as_messages(value) or []):
        if _type_of(part) in _IMAGE_TYPES:
            yield from _own_image(part)


def _own_image(part: Part) -> list[Any]:
    """Returns the image that a part holds itself, in a list that is empty if it has none."""
    return [part[key] for key in _OWN_IMAGE if part.get(key)][:1]


def placeholders(own: str) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, {_PLACEHOLDER, own})))


def pictures_in(messages: Messages) -> list[Picture]:
    """Returns the pictures of messages that are from `with_pictures`."""
    return [part["image"] for part in _parts_in(messages) if part.get("type") == "image"]


def with_pictures(
    messages: Messages,
    pictures: Sequence[Picture],
    read: Callable[[Any], Picture],
    placeholder: str,
    place: str,
) -> Messages:
    """Returns the messages as parts. `pictures` fill those that have no image of their own.

    With no part or placeholder for them, they begin the user's first message.
    """
    splits = placeholders(placeholder) if pictures and not has_image_part(messages) else None
    result = [each | {"content": _as_parts(each, read, splits, place)} for each in messages]
    parts = [part for part in _parts_in(result) if part["type"] == "image"]
    asking = next((each for each in result if each["role"] == "user"), None)
    if asking and not parts:
        parts = [{"type": "image"} for _ in pictures]
        asking["content"] = parts + asking["content"]
    empty = [part for part in parts if "image" not in part]
    if len(empty) != len(pictures) and (empty or list(pictures) != pictures_in(result)):
        raise ConfigError(
            f"{place} has {len(pictures)} image(s) in its image column, and its prompt has a place "
            f"for {len(empty)}. Give one for each, or name the column as train_image_column."
        )
    for part, picture in zip(empty, pictures, strict=False):
        part["image"] = picture
    return result


def _as_parts(
    message: dict[str, Any], read: Callable[[Any], Picture], splits: re.Pattern | None, place: str
) -> Any:
    content = without_nulls(message["content"])
    if message["role"] not in ("system", "user", "assistant") and not isinstance(content, list):
        return content
    parts: list[Part] = []
    for each in content if isinstance(content, list) else [content]:
        part = each if isinstance(each, dict) else {"type": "text", "text": each}
        if _type_of(part) in _IMAGE_TYPES:
            own = _own_image(part)
            parts.append({"type": "image"} | ({"image": read(own[0])} if own else {}))
        elif part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise ConfigError(
                f"{place} has the part {each!r:.80} in a message. Only texts and images are "
                "trained on. Leave it out."
            )
        elif splits and splits.search(part["text"]):
            texts = ([{"type": "text", "text": t}] if t else [] for t in splits.split(part["text"]))
            parts += [piece for text in texts for piece in ({"type": "image"}, *text)][1:]
        else:
            parts.append(part)
    return parts
