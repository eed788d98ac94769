"""Links vLLM's engine to a worker that runs in its process.

vLLM shows a worker a request only once it has hashed and scheduled it, and leaves it to the client
to drop the prefix cache after a weight update. This can go when a worker has a say in both.
"""

import weakref
from typing import Any

from maxtext_vllm.compat.patch import patch


def link_worker() -> None:
    """A worker that has `admit` is given the scheduler, and then each request before it."""
    from vllm.v1.engine.core import EngineCore

    @patch(EngineCore, "__init__")
    def start(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if worker := _worker(self):
            worker.link(weakref.proxy(self.scheduler))

    @patch(EngineCore, "preprocess_add_request")
    def admit(original: Any, self: Any, request: Any) -> Any:
        if worker := _worker(self):
            worker.admit(request)
        return original(self, request)


def _worker(engine: Any) -> Any:
    wrapper = getattr(engine.model_executor, "driver_worker", None)
    return wrapper.worker if wrapper and hasattr(wrapper.worker, "admit") else None
