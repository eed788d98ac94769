"""Makes an engine's calls happen one at a time, and each whole or not at all.

Ctrl-C can land between any two instructions of the main thread, so no clean-up there is safe. The
work runs on a thread of its own instead, which signals never reach. An interrupted caller leaves at
once, and its call is taken back before any later one runs.
"""

import contextlib
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any

import jax

# JAX keeps these for each thread.
_GUARDS = (
    jax.transfer_guard_host_to_device,
    jax.transfer_guard_device_to_device,
    jax.transfer_guard_device_to_host,
)


class Call:
    """The work says how to take back each of its changes. Long work stops once `abandoned`."""

    def __init__(self, work: Callable[["Call"], Any]) -> None:
        self.abandoned = False
        self._work = work
        self._guards = [guard.value for guard in _GUARDS]
        self._undo = contextlib.ExitStack()
        self._result: Any = None
        self._error: BaseException | None = None

    def on_undo(self, function: Callable[..., object], *arguments: Any) -> None:
        self._undo.callback(function, *arguments)

    def run(self) -> None:
        try:
            with contextlib.ExitStack() as guards:
                for guard, value in zip(_GUARDS, self._guards, strict=True):
                    guards.enter_context(guard(value))
                self._result = None if self.abandoned else self._work(self)
        except BaseException as error:
            self._error = error
            self.undo()

    def undo(self) -> None:
        self._result = None
        self._undo.close()

    def result(self) -> Any:
        try:
            if self._error:
                raise self._error
            return self._result
        finally:
            self._error = None  # Its traceback holds this call.


class CallQueue:
    def __init__(self) -> None:
        # This queue and a bare lock are written in C, so an interrupt cannot leave them half done.
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        thread = threading.Thread(target=_serve, args=[self._jobs], name="engine", daemon=True)
        thread.start()
        weakref.finalize(self, _stop, self._jobs, thread)

    def run[T](self, work: Callable[[Call], T]) -> T:
        """Return this straight to the user: what follows it is not covered."""
        call = Call(work)
        done = threading.Lock()
        done.acquire()
        try:
            self._jobs.put((call.run, done))
            done.acquire()
            return call.result()
        except BaseException:
            call.abandoned = True
            self._jobs.put((call.undo, None))
            raise


def _serve(jobs: queue.SimpleQueue[Any]) -> None:
    while True:
        job, done = jobs.get()
        if job is None:
            return
        job()
        del job  # It would keep the call's pages, and its engine.
        if done:
            done.release()


def _stop(jobs: queue.SimpleQueue[Any], thread: threading.Thread) -> None:
    """Also at exit, where a thread that is still inside XLA would abort the process."""
    jobs.put((None, None))
    if thread is not threading.current_thread():
        thread.join()
