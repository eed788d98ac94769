"""vLLM's renderers, which here refuse what the model would never see."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.renderers import ChatParams
from vllm.renderers.registry import RENDERER_REGISTRY
from vllm.utils.import_utils import resolve_obj_by_qualname

from maxtext_vllm.adapters.vllm.server.refusals import refuse_media
from maxtext_vllm.compat.vllm import hooks

_MEDIA = re.compile("image|audio|video")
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
    mixins = (_RefusesMedia, _ShowsTools) if mode == "hf" else (_RefusesMedia,)
    return type(base.__name__, (*mixins, base), {})


class _RefusesMedia:
    """A renderer mixin that refuses the kinds of input that the engine does not take.

    vLLM would say that the checkpoint is not multimodal, and only once it has fetched a file.
    """

    model_config: Any

    @functools.cached_property
    def _kinds(self) -> set[str]:
        if not self.model_config.supports_multimodal_inputs:
            return set()
        limit = self.model_config.get_multimodal_config().get_limit_per_prompt
        return {kind for kind in ("image", "video") if limit(kind)}

    def render_chat(self, conversations: Any, *args: Any, **kwargs: Any) -> Any:
        texts = [_only(self._kinds, each) for each in conversations]
        return super().render_chat(texts, *args, **kwargs)  # type: ignore[misc]

    async def render_chat_async(self, conversations: Any, *args: Any, **kwargs: Any) -> Any:
        texts = [_only(self._kinds, each) for each in conversations]
        return await super().render_chat_async(texts, *args, **kwargs)  # type: ignore[misc]

    def process_for_engine(self, prompt: Any, *args: Any, **kwargs: Any) -> Any:
        _require_kinds(self._kinds, prompt)
        return super().process_for_engine(prompt, *args, **kwargs)  # type: ignore[misc]

    async def process_for_engine_async(self, prompt: Any, *args: Any, **kwargs: Any) -> Any:
        _require_kinds(self._kinds, prompt)
        return await super().process_for_engine_async(prompt, *args, **kwargs)  # type: ignore[misc]


class _ShowsTools:
    """A renderer mixin that refuses tools and documents if the chat template leaves them out."""

    def render_messages(self, messages: Any, params: ChatParams) -> Any:
        render = super().render_messages  # type: ignore[misc]
        rendered = render(messages, params)
        for name, without in _without_each(params):
            try:
                other = render(messages, without)
            except VLLMValidationError:  # The template needs what was taken away.
                continue
            _require_shown(name, rendered, other)
        return rendered

    async def render_messages_async(self, messages: Any, params: ChatParams) -> Any:
        render = super().render_messages_async  # type: ignore[misc]
        rendered = await render(messages, params)
        for name, without in _without_each(params):
            try:
                other = await render(messages, without)
            except VLLMValidationError:
                continue
            _require_shown(name, rendered, other)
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


def _require_kinds(kinds: set[str], prompt: Mapping[str, Any]) -> None:
    given = prompt.get("multi_modal_data") or {}
    if hooks.is_active() and (others := sorted(given.keys() - kinds - {"prompt_embeds"})):
        refuse_media(" and ".join(others), kinds)


def _only(kinds: set[str], messages: Iterable[Any]) -> list[Any]:
    """Returns messages that can be read again: pydantic gives their lists as iterators."""
    result = list(messages)
    for index, message in enumerate(result):
        if not isinstance(message, Mapping):  # vLLM refuses it.
            continue
        lists = {key: list(value) for key, value in message.items() if isinstance(value, Iterator)}
        result[index] = {**message, **lists}
        parts = result[index].get("content") if hooks.is_active() else None
        for part in parts if isinstance(parts, list) else ():
            if isinstance(part, Mapping):
                names = [str(part.get("type")), *(key for key in part if part[key] is not None)]
                if others := set(_MEDIA.findall(" ".join(names))) - kinds:
                    refuse_media(min(others), kinds)
    return result
