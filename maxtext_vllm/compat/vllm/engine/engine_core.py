"""Calls our code where vLLM's engine has no hook. Each can go when it gets one."""

import weakref
from collections.abc import Callable
from typing import Any

from maxtext_vllm.compat.patch import patch
from maxtext_vllm.compat.vllm import hooks

_workers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def announce_worker(worker: Any) -> None:
    """Lets the scheduler find a worker that runs in its process. vLLM gives both one config."""
    _workers[id(worker.vllm_config)] = worker


def worker_of(vllm_config: Any) -> Any:
    return _workers.get(id(vllm_config))


def show_requests_to_worker() -> None:
    """Shows the worker each request as it arrives. vLLM would first hash and schedule it."""
    from vllm.v1.engine.core import EngineCore

    @patch(EngineCore, "preprocess_add_request")
    def admit(original: Any, self: Any, request: Any) -> Any:
        if worker := worker_of(self.vllm_config):
            worker.admit(request)
        return original(self, request)


def replace_grammar_manager(make: Callable[[Any], Any], applies: Callable[[Any], bool]) -> None:
    """Has `make` build the grammar manager of each engine whose config `applies` accepts.

    vLLM's own gives every request to the back end that the first one chose.
    """
    from vllm.v1.engine import core

    @patch(core, "StructuredOutputManager")
    def manager(original: Any, vllm_config: Any) -> Any:
        return (make if applies(vllm_config) else original)(vllm_config)


def check_before_sleep(check: Callable[[int], None]) -> None:
    """Has `check` run before the engine starts to sleep.

    vLLM pauses and aborts requests before it asks the worker, and stays paused on an error.
    """
    from vllm.v1.engine.core import EngineCore

    from maxtext_vllm.compat.vllm.engine.failed_requests import blaming_the_caller

    @patch(EngineCore, "sleep")
    def sleep(original: Any, self: Any, level: int = 1, *args: Any, **kwargs: Any) -> Any:
        if hooks.is_active():
            with blaming_the_caller():
                check(level)
        return original(self, level, *args, **kwargs)
