"""Calls our code at four places where vLLM has no hook. Each can go when it gets one."""

import functools
from collections.abc import Callable
from typing import Any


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
        check(request, self.vllm_config)
        return request

    InputProcessor.process_inputs = checked


def replace_grammar_manager(make: Callable[[Any], Any]) -> None:
    """vLLM's gives every request to the back end that the first one chose.

    Its checks of a grammar go too. They pass what is not enforced, and refuse some that is.
    """
    from vllm.v1.engine import core
    from vllm.v1.structured_output import backend_guidance, backend_xgrammar

    core.StructuredOutputManager = make
    backend_xgrammar.validate_xgrammar_grammar = lambda params: None
    backend_guidance.validate_guidance_grammar = lambda params, tokenizer=None: None


def check_before_sleep(check: Callable[[int], None]) -> None:
    """vLLM pauses and aborts requests before it asks the worker, and stays paused on an error."""
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.llm_engine import LLMEngine

    def checking(sleep: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(sleep)
        def checked(self: Any, level: int = 1, *args: Any, **kwargs: Any) -> Any:
            check(level)
            return sleep(self, level, *args, **kwargs)

        return checked

    AsyncLLM.sleep = checking(AsyncLLM.sleep)
    LLMEngine.sleep = checking(LLMEngine.sleep)
