"""Calls our code where vLLM's front end has no hook. Each can go when it gets one."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from maxtext_vllm.compat.patch import copy_with, patch

_active = True
_last_config: Callable[[], Any]


def set_active(active: bool) -> None:
    """Turns the front end's hooks on or off. Off, they leave vLLM as it is, for others' models."""
    global _active
    _active = active


def is_active() -> bool:
    return _active


def check_engine_arguments(check: Callable[[Any, bool], None]) -> None:
    """Calls `check` with the `EngineArgs`, and whether they are those of vLLM's blocking `LLM`.

    A platform sees only the config, in which vLLM's defaults have been filled in.
    """
    from vllm.engine.arg_utils import EngineArgs
    from vllm.usage.usage_lib import UsageContext

    @patch(EngineArgs, "create_engine_config")
    def create(
        original: Any, self: EngineArgs, usage_context: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        global _last_config
        check(self, usage_context == UsageContext.LLM_CLASS)
        config = original(self, usage_context, *args, **kwargs)
        _last_config = weakref.ref(config)
        return config


def last_config() -> Any:
    """Returns the `VllmConfig` of a command's one engine."""
    return _last_config()


def check_every_request(
    check: Callable[[Any, Any], None], end_tokens: Callable[[Any], Sequence[int]]
) -> None:
    """Calls `check` with each request and the engine's config.

    `Platform.validate_request` is not given that config.

    vLLM's check of options beside drafts is skipped, since it is about vLLM's own sampler. So are
    those of a named grammar back end, which `check` takes over.

    `end_tokens` is given vLLM's `ModelConfig`. With `--hf-config-path`, vLLM itself does not read
    the model's generation_config.json. With no such file it adds the default of transformers'
    config class, at which `generate` does not stop.
    """
    from vllm.config import StructuredOutputsConfig
    from vllm.v1.engine.input_processor import InputProcessor

    any_backend = StructuredOutputsConfig(backend="auto")

    @patch(InputProcessor, "process_inputs")
    def process(original: Any, self: InputProcessor, *args: Any, **kwargs: Any) -> Any:
        if not _active:
            return original(self, *args, **kwargs)
        processor = copy_with(
            self,
            speculative_config=None,
            structured_outputs_config=any_backend,
            generation_config_fields={"eos_token_id": list(end_tokens(self.model_config))},
        )
        request = original(processor, *args, **kwargs)
        check(request, self.vllm_config)
        return request


def leave_grammars_unchecked() -> None:
    """vLLM's check passes what is not enforced, refuses some that is, and has no bound on its time.

    Its validators of bodies and its tool parsers call it too.
    """
    from vllm.v1.structured_output import backend_xgrammar

    @patch(backend_xgrammar, "validate_xgrammar_grammar")
    def validate(original: Any, *args: Any, **kwargs: Any) -> None:
        if not _active:
            original(*args, **kwargs)
