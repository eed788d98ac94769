"""A mixin for vLLM's renderers, through which every route's images and embeddings pass."""

import asyncio
import functools
from collections.abc import Callable, Mapping
from typing import Any

from vllm.multimodal.media.base import MediaDecodedBudget
from vllm.renderers import BaseRenderer, ChatParams, TokenizeParams

from maxtext_vllm.adapters.vllm.media import overrides, parts, prompt_embeds
from maxtext_vllm.adapters.vllm.media.files import charge
from maxtext_vllm.adapters.vllm.media.images import as_rgb, checked_images
from maxtext_vllm.adapters.vllm.media.markers import Markers
from maxtext_vllm.adapters.vllm.media.videos import checked_videos
from maxtext_vllm.adapters.vllm.options import refuse
from maxtext_vllm.compat.vllm import hooks


class ChecksMedia(BaseRenderer):
    @functools.cached_property
    def _kinds(self) -> set[str]:
        if not self.model_config.supports_multimodal_inputs:
            return set()
        limit = self.model_config.get_multimodal_config().get_limit_per_prompt
        return {kind for kind in ("image", "video") if limit(kind)}

    @functools.cached_property
    def _hf_processor(self) -> Any:
        return self.get_mm_processor().info.get_hf_processor()

    @functools.cached_property
    def _markers(self) -> Markers:
        return Markers(self._hf_processor, self.model_config.hf_config)

    @functools.cached_property
    def default_cmpl_tok_params(self) -> TokenizeParams:
        """Gives a plain prompt its special tokens. vLLM drops Gemma 4's once it takes images."""
        params = super().default_cmpl_tok_params
        return params.with_kwargs(add_special_tokens=True) if hooks.is_active() else params

    @property
    def _takes_embeddings(self) -> bool:
        return hooks.is_active() and bool(self.model_config.enable_prompt_embeds)

    def render_chat(self, conversations: Any, *args: Any, **kwargs: Any) -> Any:
        chats = self._checked_chats(conversations, *args, **kwargs)
        return super().render_chat(chats, *args, **kwargs)

    async def render_chat_async(self, conversations: Any, *args: Any, **kwargs: Any) -> Any:
        chats = await self._call(self._checked_chats, conversations, *args, **kwargs)
        return await super().render_chat_async(chats, *args, **kwargs)

    def render_prompts(self, prompts: Any) -> Any:
        return super().render_prompts(self._checked_prompts(prompts))

    async def render_prompts_async(self, prompts: Any) -> Any:
        return await super().render_prompts_async(await self._call(self._checked_prompts, prompts))

    def process_for_engine(self, prompt: Any, *args: Any, **kwargs: Any) -> Any:
        result = super().process_for_engine(self._checked(prompt), *args, **kwargs)
        return self._checked_result(result)

    async def process_for_engine_async(self, prompt: Any, *args: Any, **kwargs: Any) -> Any:
        result = await super().process_for_engine_async(self._checked(prompt), *args, **kwargs)
        return self._checked_result(result)

    async def _call(self, check: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Files of embeddings take too long to check on the server's loop."""
        if self._takes_embeddings:
            return await asyncio.to_thread(check, *args, **kwargs)
        return check(*args, **kwargs)

    def _checked_chats(
        self, conversations: Any, chat_params: ChatParams, *_: Any, **__: Any
    ) -> list[list[Any]]:
        chats = [parts.listed(each) for each in conversations]
        for messages in chats if hooks.is_active() else ():
            parts.check_parts(messages, self._kinds)
            for file in parts.embedding_files(messages) if self._takes_embeddings else ():
                prompt_embeds.check_file(file)
        if hooks.is_active() and self._kinds:
            engines = self.model_config.get_multimodal_config().media_io_kwargs
            overrides.check_io_kwargs(chat_params.media_io_kwargs or {}, engines)
        return chats

    def _checked_prompts(self, prompts: Any) -> Any:
        """Checks embeddings before vLLM loads them, or takes their first axis for the tokens'."""
        if not self._takes_embeddings:
            return prompts
        checked = []
        for prompt in prompts:
            rows = {}
            if isinstance(prompt, bytes):
                prompt_embeds.check_file(prompt)
            elif "prompt_embeds" in prompt:
                given = prompt["prompt_embeds"]
                rows["prompt_embeds"] = prompt_embeds.checked_rows(given, self.model_config)
            checked.append(prompt | rows if rows else prompt)
        return checked

    def _checked(self, prompt: Any) -> Any:
        if not hooks.is_active():
            return prompt
        given = prompt.get("multi_modal_data") or {}
        if others := sorted(given.keys() - self._kinds):
            parts.refuse_media(" and ".join(others), self._kinds)
        if "prompt_embeds" in prompt and self._takes_embeddings:
            return prompt_embeds.checked_prompt(prompt, self.model_config)
        prompt_embeds.require_places(prompt)
        if not given and any((prompt.get("multi_modal_uuids") or {}).values()):
            refuse("multi_modal_uuids", "cannot stand for images. Send them each time")
        if self._kinds and not given:
            self._markers.check(prompt.get("prompt_token_ids") or (), {})
        return prompt

    def _checked_result(self, engine_input: Any) -> Any:
        if hooks.is_active():
            prompt_embeds.check_beside_images(engine_input, self.model_config)
        return engine_input

    def _apply_prompt_embeds_to_prompt(self, prompt: Any, tensors: Any, marker: int) -> None:
        """vLLM makes a row for each token of a chat before it looks at the chat's length."""
        limit = self.model_config.max_model_len
        if hooks.is_active() and len(prompt.get("prompt_token_ids") or ()) > limit:
            refuse("prompt", f"has more text beside its prompt_embeds than {limit} tokens. Cut it")
        super()._apply_prompt_embeds_to_prompt(prompt, tensors, marker)

    def _process_multimodal(
        self, prompt: list[int], mm_data: Any, mm_uuids: Any, mm_processor_kwargs: Any, **rest: Any
    ) -> Any:
        """Has vLLM know each image by its pixels and the processor's options, and never by a uuid.

        It runs on one thread, so only one prompt's images are ever decoded at once.
        """
        if not hooks.is_active():
            return super()._process_multimodal(
                prompt, mm_data, mm_uuids, mm_processor_kwargs, **rest
            )
        options = mm_processor_kwargs or {}
        engines = self.model_config.get_multimodal_config().mm_processor_kwargs
        overrides.check_processor_kwargs(options, self._hf_processor, engines)
        items = self._checked_items(mm_data)
        self._markers.check(prompt, {kind: len(each) for kind, each in items.items()})
        return self._processed(prompt, self._decoded(items, options), options)

    def _checked_items(self, given: Mapping[str, Any]) -> dict[str, list[Any]]:
        items: dict[str, list[Any]] = {
            "image": checked_images(given.get("image", [])),
            "video": checked_videos(given.get("video", [])),
        }
        budget = MediaDecodedBudget()
        charge(budget, "image", sum(4 * each.width * each.height for each in items["image"]))
        charge(budget, "video", sum(frames.nbytes for frames, _ in items["video"]))
        for kind, each in items.items():
            self.get_mm_processor().info.validate_num_items(kind, len(each))
        return items

    def _decoded(self, items: Mapping[str, list[Any]], options: Any) -> dict[str, list[Any]]:
        """Stops as soon as the images are too long, since the processor's output is large.

        What it makes of each on the way is then in its cache.
        """
        decoded: dict[str, list[Any]] = {}
        left = sum(map(len, items.values()))
        room = self.model_config.max_model_len
        for kind, each in items.items():
            for item in map(as_rgb, each) if kind == "image" else each:
                decoded.setdefault(kind, []).append(item)
                left -= 1
                if left and (room := room - self._length(kind, item, options)) <= 0:
                    reason = f"is longer than --max-model-len, {self.model_config.max_model_len}"
                    refuse("prompt", f"{reason}, with its images. Send fewer or smaller ones")
        return decoded

    def _length(self, kind: str, item: Any, options: Any) -> int:
        marker = self.get_mm_processor().dummy_inputs.get_dummy_text({kind: 1})
        ids = self._hf_processor.tokenizer.encode(marker, add_special_tokens=False)
        (place,) = self._processed(ids, {kind: [item]}, options)["mm_placeholders"][kind]
        return int(place.length)

    def _processed(self, prompt: list[int], items: Mapping[str, Any], options: Any) -> Any:
        try:
            return super()._process_multimodal(prompt, items, None, options)
        except (ArithmeticError, AssertionError, LookupError, RuntimeError, ValueError) as error:
            # vLLM's own error quotes the pixels, and leaves out the processor's reason.
            reason = str(error.__cause__ or error)[:300].rstrip(".")
            refuse(" or ".join(items), f"does not suit the model's processor: {reason}")
