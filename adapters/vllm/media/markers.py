"""Checks that a prompt has one marker for each image and video, and no other of their tokens.

vLLM fills the first markers, and takes any further one for a word.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from maxtext_vllm.adapters.vllm.options import refuse


class Markers:
    """`processor` and `config` are transformers'."""

    def __init__(self, processor: Any, config: Any) -> None:
        tokenizer = processor.tokenizer
        self._tokens: dict[int, tuple[str, str | None]] = {}
        for kind in "image", "video", "audio":
            if (filler := getattr(config, f"{kind}_token_id", None)) is not None:
                self._tokens[filler] = tokenizer.convert_ids_to_tokens(filler), None
            if marker := getattr(processor, f"{kind}_token", None):
                self._tokens[tokenizer.convert_tokens_to_ids(str(marker))] = str(marker), kind

    def check(self, ids: Sequence[int], counts: Mapping[str, int]) -> None:
        for token, (text, kind) in self._tokens.items():
            found, given = list(ids).count(token), counts.get(kind or "", 0)
            if found == given:
                continue
            if kind is None:
                refuse("prompt", f"holds {text}, which only an image may bring. Remove it")
            remedy = (
                "Remove the marker from the text, or send what it stands for"
                if found > given
                else "Give each a marker, which the chat template must write, and which "
                "truncate_prompt_tokens must not cut off"
            )
            refuse("prompt", f"has {found} of the marker {text} for {given} {kind}(s). {remedy}")
