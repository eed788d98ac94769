"""Calls our code at six places where vLLM has no hook. Each can go when it gets one."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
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

    create = EngineArgs.create_engine_config

    @functools.wraps(create)
    def checked(self: EngineArgs, *args: Any, **kwargs: Any) -> Any:
        check(self)
        return create(self, *args, **kwargs)

    EngineArgs.create_engine_config = checked


def check_every_request(check: Callable[[Any, Any], None]) -> None:
    """With the engine's config, which `Platform.validate_request` is not given."""
    from vllm.v1.engine.input_processor import InputProcessor

    process = InputProcessor.process_inputs

    @functools.wraps(process)
    def checked(self: InputProcessor, *args: Any, **kwargs: Any) -> Any:
        request = process(self, *args, **kwargs)
        if _active:
            check(request, self.vllm_config)
        return request

    InputProcessor.process_inputs = checked


def check_media(check: Callable[[str], None]) -> None:
    """`check` is given a modality. vLLM would say that the checkpoint is not multimodal."""
    from vllm.renderers.base import BaseRenderer
    from vllm.renderers.chat_utils.item_tracker import BaseMultiModalItemTracker

    add = BaseMultiModalItemTracker.add
    process = BaseRenderer._process_multimodal

    @functools.wraps(add)
    def adding(self: Any, modality: str, *args: Any, **kwargs: Any) -> Any:
        if _active:
            check(modality)
        return add(self, modality, *args, **kwargs)

    @functools.wraps(process)
    def processing(self: Any, prompt: Any, mm_data: Any, *args: Any, **kwargs: Any) -> Any:
        if _active:
            check(" and ".join(mm_data))
        return process(self, prompt, mm_data, *args, **kwargs)

    BaseMultiModalItemTracker.add = adding
    BaseRenderer._process_multimodal = processing


def replace_grammar_manager(make: Callable[[Any], Any], applies: Callable[[Any], bool]) -> None:
    """vLLM's gives every request to the back end that the first one chose.

    Its checks of a grammar go too. They pass what is not enforced, and refuse some that is.
    """
    from vllm.v1.engine import core
    from vllm.v1.structured_output import backend_guidance, backend_outlines, backend_xgrammar

    def unless_active(validate: Callable[..., None]) -> Callable[..., None]:
        return lambda *args, **kwargs: None if _active else validate(*args, **kwargs)

    usual = core.StructuredOutputManager
    core.StructuredOutputManager = lambda config: (make if applies(config) else usual)(config)
    backend_xgrammar.validate_xgrammar_grammar = unless_active(
        backend_xgrammar.validate_xgrammar_grammar
    )
    backend_guidance.validate_guidance_grammar = unless_active(
        backend_guidance.validate_guidance_grammar
    )

    @patch(backend_outlines, "validate_structured_output_request_outlines")
    def validate(original: Any, params: Any) -> None:
        """It would expand a schema to a regex, which has no bound on its length."""
        if not _active or params.structured_outputs.json is None:
            original(params)


def load_tokenizers_within(context: Callable[[str], AbstractContextManager[None]]) -> None:
    """`context` is given the tokenizer's name or folder."""
    from vllm.tokenizers.hf import CachedHfTokenizer

    load = CachedHfTokenizer.from_pretrained.__func__

    def loading(cls: type, path_or_repo_id: Any, *args: Any, **kwargs: Any) -> Any:
        with context(path_or_repo_id):
            return load(cls, path_or_repo_id, *args, **kwargs)

    CachedHfTokenizer.from_pretrained = classmethod(loading)


def check_before_sleep(check: Callable[[int, Any], None]) -> None:
    """vLLM pauses and aborts requests before it asks the worker, and stays paused on an error."""
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.llm_engine import LLMEngine

    def checking(sleep: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(sleep)
        def checked(self: Any, level: int = 1, *args: Any, **kwargs: Any) -> Any:
            if _active:
                check(level, self.vllm_config)
            return sleep(self, level, *args, **kwargs)

        return checked

    AsyncLLM.sleep = checking(AsyncLLM.sleep)
    LLMEngine.sleep = checking(LLMEngine.sleep)
