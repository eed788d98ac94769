"""Compiles grammars in another process, since nothing else can stop a compile once it has begun.

That process imports its library once, and forks for each grammar. The kernel ends a fork that
passes its time. The process ends itself when its input closes, as it does when the engine dies.
"""

import dataclasses
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import Any

COMPILE_SECONDS = 5.0
STEP_SECONDS = 0.25
# Beside a busy engine, Linux gives a process of this niceness about a quarter of a core.
_NICENESS = 5


@dataclasses.dataclass(frozen=True)
class Failure:
    """Why a compile failed: the library's own message, or that the time was up."""

    reason: str


class CompileProcess:
    """A process that compiles grammars for one thread.

    `load` runs once in that process, and returns the function that each fork calls.
    """

    def __init__(self, load: Callable[[], Callable[..., Any]]) -> None:
        self._load = load
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, *arguments: Any) -> Any:
        """Returns the result of `load`'s function for these arguments, or a `Failure`."""
        if self._process is None or self._process.poll() is not None:
            self._process = self._start()
        assert self._process.stdout
        _send(self._process.stdin, arguments)
        succeeded, result = pickle.load(self._process.stdout)
        return result if succeeded else Failure(result)

    def _start(self) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            process_group=0,  # Ctrl-C is for the engine, and `close` ends the fork too.
        )
        niceness = os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS
        os.setpriority(os.PRIO_PROCESS, process.pid, niceness)
        _send(process.stdin, self._load)
        return process

    def close(self) -> None:
        if self._process and self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def allow_seconds(seconds: float) -> None:
    """Limits the processor time that this fork may take from now on. 0 means no limit."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def _send(pipe: Any, value: Any) -> None:
    pickle.dump(value, pipe)
    pipe.flush()


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    jobs: Any = sys.stdin.buffer
    function = pickle.load(jobs)()
    while jobs.peek(1):
        arguments = pickle.load(jobs)
        if not (child := os.fork()):
            try:
                _send(replies, _attempt(function, arguments))
                os._exit(0)
            finally:
                os._exit(1)
        if os.waitpid(child, 0)[1]:
            reason = f"it took over {COMPILE_SECONDS:g} s to compile, or {STEP_SECONDS} s a token"
            _send(replies, (False, reason))


def _attempt(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[bool, Any]:
    try:
        allow_seconds(COMPILE_SECONDS)
        return True, function(*arguments)
    except Exception as error:
        return False, str(error)
    finally:
        allow_seconds(0)


if __name__ == "__main__":
    _serve()
