"""vLLM's renderers, which here refuse what the model would never see."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.renderers import ChatParams
from vllm.renderers.registry import RENDERER_REGISTRY
from vllm.utils.import_utils import resolve_obj_by_qualname

from maxtext_vllm.adapters.vllm.media.parts import without_media
from maxtext_vllm.adapters.vllm.media.rendering import ChecksMedia
from maxtext_vllm.compat.vllm import hooks

_VLLMS_OWN = dict(RENDERER_REGISTRY.renderers)


def register() -> None:
    for mode in _VLLMS_OWN:
        del RENDERER_REGISTRY.renderers[mode]  # Or vLLM warns that it is overwritten.
        RENDERER_REGISTRY.register(mode, __name__, mode)


@functools.cache
def __getattr__(mode: str) -> type:
    """Returns a mode's renderer class to vLLM's registry, importing only that one's libraries."""
    if mode not in _VLLMS_OWN:
        raise AttributeError(f"module {__name__!r} has no attribute {mode!r}")
    base = resolve_obj_by_qualname(".".join(_VLLMS_OWN[mode]))
    mixins = (ChecksMedia, _ShowsTools) if mode == "hf" else (ChecksMedia,)
    return type(base.__name__, (*mixins, base), {})


class _ShowsTools:
    """A renderer mixin that refuses tools and documents if the chat template leaves them out.

    It compares prompts without their images, which would otherwise be fetched again.
    """

    def render_messages(self, messages: Any, params: ChatParams) -> Any:
        render = super().render_messages  # type: ignore[misc]
        rendered = render(messages, params)
        for name, without in _without_each(params):
            texts = without_media(messages)
            try:
                other = render(texts, without)
            except VLLMValidationError:  # The template needs what was taken away.
                continue
            _require_shown(name, rendered if texts == messages else render(texts, params), other)
        return rendered

    async def render_messages_async(self, messages: Any, params: ChatParams) -> Any:
        render = super().render_messages_async  # type: ignore[misc]
        rendered = await render(messages, params)
        for name, without in _without_each(params):
            texts = without_media(messages)
            try:
                other = await render(texts, without)
            except VLLMValidationError:
                continue
            shown = rendered if texts == messages else await render(texts, params)
            _require_shown(name, shown, other)
        return rendered


def _without_each(params: ChatParams) -> Iterator[tuple[str, ChatParams]]:
    given = params.chat_template_kwargs
    for name in ("tools", "documents") if hooks.is_active() else ():
        if given.get(name):
            yield name, dataclasses.replace(params, chat_template_kwargs=given | {name: None})


def _require_shown(name: str, rendered: Any, without: Any) -> None:
    if rendered[1] == without[1]:
        raise VLLMValidationError(
            f"The chat template ignores {name}, so the model would never see them. Leave them "
            "out, or start the server with a --chat-template that shows them.",
            parameter=name,
        )
