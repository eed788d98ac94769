"""Checks the parts of a conversation, before anything in them is fetched or decoded."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NoReturn

from maxtext_vllm.adapters.vllm.options import refuse

_MEDIA = re.compile("image|audio|video")
_EMBEDS = "prompt_embeds"


def listed(messages: Iterable[Any]) -> list[Any]:
    """Returns messages that can be read again: pydantic gives their lists as iterators."""
    return [
        {key: list(value) if isinstance(value, Iterator) else value for key, value in each.items()}
        if isinstance(each, Mapping)
        else each  # vLLM refuses it.
        for each in messages
    ]


def check_parts(messages: list[Any], kinds: Collection[str]) -> None:
    for message in messages:
        for part in _parts(message):
            if isinstance(part, Mapping):
                _check_part(part, kinds)


def embedding_files(messages: list[Any]) -> list[Any]:
    given = (part for each in messages for part in _parts(each) if isinstance(part, Mapping))
    return [part.get("data") for part in given if _EMBEDS in (part.get("type"), *part)]


def without_media(messages: list[Any]) -> list[Any]:
    """Returns the messages with a word in place of each image, video and embedding."""
    word = {"type": "text", "text": "image"}
    return [
        {**message, "content": [word if _is_media(part) else part for part in _parts(message)]}
        if any(map(_is_media, _parts(message)))
        else message
        for message in messages
    ]


def refuse_media(modality: str, served: Collection[str]) -> NoReturn:
    takes = " and ".join(["text", *sorted(served)])
    refuse(modality, f"input is not served: this engine takes {takes}. See docs/images.md")


def _parts(message: Any) -> list[Any]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return content if isinstance(content, list) else []


def _names(part: Mapping[str, Any]) -> str:
    return " ".join([str(part.get("type")), *(key for key in part if part[key] is not None)])


def _is_media(part: Any) -> bool:
    names = _names(part) if isinstance(part, Mapping) else ""
    return _EMBEDS in names or bool(_MEDIA.search(names))


def _check_part(part: Mapping[str, Any], kinds: Collection[str]) -> None:
    names = _names(part)
    if not (found := set(_MEDIA.findall(names))):
        return
    if others := found.difference(kinds):
        refuse_media(min(others), kinds)
    kind = min(found)
    if f"{kind}_embeds" in names:
        refuse(f"{kind}_embeds", f"is not implemented. Send the {kind} itself")
    if len(found) > 1 or kind not in (part.get("type") or kind) or part.get("text"):
        refuse(kind, "shares a part with other content, and one would be ignored. Split the part")
    for holder in part, part.get("image_url"):
        if isinstance(holder, Mapping) and holder.get("detail") not in (None, "auto", "high"):
            reason = "can only be auto or high: the model's processor chooses the resolution"
            refuse("detail", f"{reason}. For fewer tokens, scale the image down")
