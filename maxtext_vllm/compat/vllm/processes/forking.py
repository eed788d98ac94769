"""Forks the engine of `vllm serve`. A spawned one imports vLLM again, which is most of a start.

This can go when an engine starts without importing torch and transformers.
"""

import contextlib
import gc
import os
import signal
import socket
import stat
import sys
from pathlib import Path


def choose_start_method() -> None:
    """Has `vllm serve` fork its engine on Linux, and everything else spawn it.

    A fork hangs if the parent has used JAX. A program may have; `vllm serve` has not.
    """
    name = "VLLM_WORKER_MULTIPROC_METHOD"
    if os.environ.get(name):
        return
    serving = Path(sys.argv[0]).name == "vllm" and sys.argv[1:2] == ["serve"]
    os.environ[name] = "fork" if serving and sys.platform == "linux" else "spawn"
    if os.environ[name] == "fork":
        os.register_at_fork(after_in_child=_leave_the_server)


def _leave_the_server() -> None:
    """Drops the server's sockets, or the engine would hold its port and pass it its own signals."""
    signal.set_wakeup_fd(-1)
    gc.freeze()  # A collection would copy every page of the parent's objects.
    with open(os.devnull) as nothing:
        for handle in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                if handle > 2 and stat.S_ISSOCK(os.fstat(handle).st_mode) and _named(handle):
                    os.dup2(nothing.fileno(), handle, inheritable=False)


def _named(handle: int) -> bool:
    """Returns whether a socket has a name. A pipe to the parent is a socket too, but has none."""
    with socket.socket(fileno=os.dup(handle)) as inherited:
        return bool(inherited.getsockname())
