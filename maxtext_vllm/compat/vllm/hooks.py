"""Calls our code where vLLM has no hook. Each can go when it gets one."""

from collections.abc import Callable
from typing import Any

from maxtext_vllm.compat.patch import patch

_active = True


def set_active(active: bool) -> None:
    """Off, the front end's hooks leave vLLM as it is, for a model that is not ours."""
    global _active
    _active = active


def is_active() -> bool:
    return _active


def check_engine_arguments(check: Callable[[Any], None]) -> None:
    """A platform sees only the config, in which vLLM's defaults have been filled in."""
    from vllm.engine.arg_utils import EngineArgs

    @patch(EngineArgs, "create_engine_config")
    def create(original: Any, self: EngineArgs, *args: Any, **kwargs: Any) -> Any:
        check(self)
        return original(self, *args, **kwargs)


def check_every_request(check: Callable[[Any, Any], None]) -> None:
    """With the engine's config, which `Platform.validate_request` is not given."""
    from vllm.v1.engine.input_processor import InputProcessor

    @patch(InputProcessor, "process_inputs")
    def process(original: Any, self: InputProcessor, *args: Any, **kwargs: Any) -> Any:
        request = original(self, *args, **kwargs)
        if _active:
            check(request, self.vllm_config)
        return request


def check_media(check: Callable[[str], None]) -> None:
    """`check` is given a modality. vLLM would say that the checkpoint is not multimodal."""
    from vllm.renderers.base import BaseRenderer
    from vllm.renderers.chat_utils.item_tracker import BaseMultiModalItemTracker

    @patch(BaseMultiModalItemTracker, "add")
    def add(original: Any, self: Any, modality: str, *args: Any, **kwargs: Any) -> Any:
        if _active:
            check(modality)
        return original(self, modality, *args, **kwargs)

    @patch(BaseRenderer, "_process_multimodal")
    def process(original: Any, self: Any, prompt: Any, mm_data: Any, *args: Any, **kw: Any) -> Any:
        if _active:
            check(" and ".join(mm_data))
        return original(self, prompt, mm_data, *args, **kw)


def replace_grammar_manager(make: Callable[[Any], Any], applies: Callable[[Any], bool]) -> None:
    """vLLM's gives every request to the back end that the first one chose.

    Its checks of a grammar go too. They pass what is not enforced, and refuse some that is.
    """
    from vllm.v1.engine import core
    from vllm.v1.structured_output import backend_guidance, backend_outlines, backend_xgrammar

    @patch(core, "StructuredOutputManager")
    def manager(original: Any, vllm_config: Any) -> Any:
        return (make if applies(vllm_config) else original)(vllm_config)

    @patch(backend_xgrammar, "validate_xgrammar_grammar")
    @patch(backend_guidance, "validate_guidance_grammar")
    def unless_active(original: Any, *args: Any, **kwargs: Any) -> None:
        if not _active:
            original(*args, **kwargs)

    @patch(backend_outlines, "validate_structured_output_request_outlines")
    def validate(original: Any, params: Any) -> None:
        """It would expand a schema to a regex, which has no bound on its length."""
        if not _active or params.structured_outputs.json is None:
            original(params)


def check_before_sleep(check: Callable[[int, Any], None]) -> None:
    """vLLM pauses and aborts requests before it asks the worker, and stays paused on an error."""
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.llm_engine import LLMEngine

    @patch(AsyncLLM, "sleep")
    @patch(LLMEngine, "sleep")
    def sleep(original: Any, self: Any, level: int = 1, *args: Any, **kwargs: Any) -> Any:
        if _active:
            check(level, self.vllm_config)
        return original(self, level, *args, **kwargs)
