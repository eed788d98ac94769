"""Ends each process that vLLM starts when its parent dies, as it may of `kill -9`.

An engine would otherwise live on with all its memory. This can go when vLLM's engines, API servers
and coordinator watch their parent.
"""

import contextlib
import functools
import multiprocessing
import multiprocessing.util
import os
import signal
import threading
import time

import psutil

_VLLM_PROCESSES = ("ApiServer", "APIServer", "EngineCore", "VLLM_DP_Coordinator")
_SECONDS_BETWEEN_LOOKS = 0.5


@functools.cache
def end_children_with_their_parent() -> None:
    """Has each of vLLM's processes watch its parent.

    A spawned child calls this itself as it imports vLLM. A forked one inherits it.
    """
    _watch_if_vllms()
    multiprocessing.util.register_after_fork(_watch_if_vllms, lambda watch: watch())


def _watch_if_vllms() -> None:
    if multiprocessing.current_process().name.startswith(_VLLM_PROCESSES):
        threading.Thread(target=_watch, name="watch_parent", daemon=True).start()


def _watch() -> None:
    """Kills this process once its parent has ended.

    Linux's own signal for this would come when the starting thread ends, not its process.
    """
    while (parent := multiprocessing.parent_process()) is None:  # A spawn is still importing.
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(parent.pid)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
    os.kill(os.getpid(), signal.SIGKILL)
