"""Ends the engine's process when one of its threads dies.

vLLM watches the process and not the threads that carry its requests and outputs. Without one of
them no request is answered again, and /health still says 200. This can go when vLLM watches them.
"""

import logging
import os
import threading
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler

from maxtext_vllm.compat.vllm.engine.engine_process import engine_owns_process

logger = logging.getLogger(__name__)


class GuardsThreads(Scheduler):
    """Installs the hook that ends the process.

    It is a scheduler, since every engine makes one before it starts its threads, on any worker.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if engine_owns_process():
            threading.excepthook = _end_process


def _end_process(failure: Any) -> None:
    try:
        error = (failure.exc_type, failure.exc_value, failure.exc_traceback)
        logger.critical("The engine stops, because %s died.", failure.thread, exc_info=error)
    finally:
        # An orderly shutdown would wait for the dead thread. The front end sees the process end.
        os._exit(1)
