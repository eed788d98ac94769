"""Lets us turn a pooling request's text into tokens.

vLLM applies neither a folder's default prompt nor its chat template as sentence-transformers does,
and its truncation cuts off the tokens at which a causal model is read. Its `IOProcessor` plugins
serve only `/pooling`. This can go when those serve every pooling route.
"""

from collections.abc import Callable
from typing import Any, Protocol

from vllm.entrypoints.pooling.base.io_processor import PoolingIOProcessor
from vllm.entrypoints.pooling.embed.io_processor import EmbedIOProcessor
from vllm.entrypoints.pooling.embed.protocol import CohereEmbedRequest
from vllm.entrypoints.pooling.scoring.io_processor import (
    BiEncoderIOProcessor,
    CrossEncoderIOProcessor,
)
from vllm.exceptions import VLLMValidationError

from maxtext_vllm.compat.patch import patch
from maxtext_vllm.compat.vllm import hooks

PROMPT = "maxtext_vllm_prompt"
"""In an item of a request: the prompt that its `input_type` names."""


class Inputs(Protocol):
    """Each method takes vLLM's render parameters for one item, and returns them with token ids."""

    def text(self, item: dict[str, Any]) -> dict[str, Any]: ...

    def pair(self, item: dict[str, Any]) -> dict[str, Any]: ...


def tokenize_with(make: Callable[[Any], Inputs]) -> None:
    """Calls `make` with each of vLLM's processors, of which a route has one."""

    @patch(PoolingIOProcessor, "__init__")
    def init(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        self.maxtext_inputs = make(self) if hooks.is_active() else None

    @patch(PoolingIOProcessor, "render")
    def render_text(original: Any, self: Any, item: Any) -> Any:
        is_raw = self.maxtext_inputs and not isinstance(self, CrossEncoderIOProcessor)
        return original(self, self.maxtext_inputs.text(item) if is_raw else item)

    @patch(CrossEncoderIOProcessor, "render")
    def render_pair(original: Any, self: Any, item: Any) -> Any:
        if not self.maxtext_inputs:
            return original(self, item)
        return PoolingIOProcessor.render(self, self.maxtext_inputs.pair(item))

    @patch(EmbedIOProcessor, "get_request_factory_online")
    def name_prompt(original: Any, self: Any, context: Any) -> Any:
        """vLLM would put `input_type`'s prompt in any chat template that the tokenizer has."""
        request = context.request
        if not (self.maxtext_inputs and isinstance(request, CohereEmbedRequest)):
            return original(self, context)
        self._validate_input_type(request.input_type)
        context.request = request.model_copy(update={"input_type": None})
        prompt = {PROMPT: self.task_instructions[request.input_type]} if request.input_type else {}
        return [item | prompt for item in original(self, context)]

    @patch(BiEncoderIOProcessor, "get_request_factory_offline")
    def refuse_template(original: Any, self: Any, context: Any) -> Any:
        if self.maxtext_inputs and context.chat_template:
            raise VLLMValidationError(
                "chat_template has no effect where each text is embedded alone. Leave it out.",
                parameter="chat_template",
            )
        return original(self, context)


def compare_tokens_in_front_end(serving: Any) -> None:
    """By default `/score` leaves late interaction to a Triton kernel in vLLM's own worker."""

    @patch(serving.ServingScores, "__init__")
    def init(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        if hooks.is_active():
            kwargs["enable_flash_late_interaction"] = False
        original(self, *args, **kwargs)
