"""Makes each of an engine's calls happen whole or not at all: alone, or sharing steps with others.

Ctrl-C can land between any two instructions of the main thread, so no clean-up there is safe. The
work runs on a thread of its own instead, which signals never reach. An interrupted caller leaves at
once, and its call is taken back before any later one runs.
"""

import contextlib
import dataclasses
import functools
import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax

# JAX keeps these for each thread.
_GUARDS = (
    jax.transfer_guard_host_to_device,
    jax.transfer_guard_device_to_device,
    jax.transfer_guard_device_to_host,
)


@dataclasses.dataclass(frozen=True)
class Pending[T]:
    """A call that has begun. `step` advances every call that is pending with it."""

    step: Callable[[], None]
    done: Callable[[], bool]
    result: Callable[[], T]

    def run_alone(self, call: "Call") -> T:
        while not self.done():
            if call.abandoned:
                raise InterruptedError
            self.step()
        return self.result()


class Call:
    """One call to the engine. Its work says, with `on_undo`, how to take back each change."""

    def __init__(self) -> None:
        self.abandoned = False
        self.thread = threading.get_ident()  # The caller's.
        self._guards = [guard.value for guard in _GUARDS]
        self._undo = contextlib.ExitStack()
        self._result: Any = None
        self._error: BaseException | None = None

    def on_undo(self, function: Callable[..., object], *arguments: Any) -> None:
        self._undo.callback(function, *arguments)

    @contextlib.contextmanager
    def transfer_guards(self) -> Iterator[None]:
        with contextlib.ExitStack() as guards:
            for guard, value in zip(_GUARDS, self._guards, strict=True):
                guards.enter_context(guard(value))
            yield

    def attempt[T](self, work: Callable[[], T]) -> T | None:
        """Returns the work's result, or None if it fails or the caller has left."""
        try:
            with self.transfer_guards():
                return None if self.abandoned else work()
        except BaseException as error:
            self.fail(error)
            return None

    def finish(self, work: Callable[[], Any]) -> None:
        self._result = self.attempt(work)

    def fail(self, error: BaseException) -> None:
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


class _PendingCalls:
    """The calls that share steps. Only the engine's thread uses this.

    Each call has a lock, on which its caller waits.
    """

    def __init__(self) -> None:
        self.calls: dict[Call, tuple[Pending[Any], threading.Lock]] = {}

    def start(self, call: Call, start: Callable[[Call], Pending[Any]], done: Any) -> None:
        if pending := call.attempt(lambda: start(call)):
            self.calls[call] = pending, done
        else:
            done.release()

    def step(self) -> None:
        for call in [call for call in self.calls if call.abandoned]:
            del self.calls[call]
            call.undo()
        if not self.calls:
            return
        oldest = next(iter(self.calls))
        try:
            with oldest.transfer_guards():
                self.calls[oldest][0].step()
        except BaseException as error:  # The engine's own fault, which ends every call in it.
            for call in list(self.calls):
                call.fail(error)
                self.calls.pop(call)[1].release()
        for call in [call for call, (pending, _) in self.calls.items() if pending.done()]:
            call.finish(self.calls[call][0].result)
            self.calls.pop(call)[1].release()

    def finish(self) -> None:
        while self.calls:
            self.step()


class CallQueue:
    """Runs calls on the engine's thread. They begin in the order made, so none can be starved."""

    def __init__(self) -> None:
        # This queue and a bare lock are written in C, so an interrupt cannot leave them half done.
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._pending = _PendingCalls()
        thread = threading.Thread(
            target=_serve, args=[self._jobs, self._pending], name="engine", daemon=True
        )
        thread.start()
        weakref.finalize(self, _stop, self._jobs, thread)

    def run[T](self, work: Callable[[Call], T]) -> T:
        """Runs `work` alone, once the earlier calls have ended.

        Return the result straight to the user: an interrupt after this does not undo the call.
        """
        call = Call()
        done = threading.Lock()
        return self._wait(call, done, (functools.partial(_alone, self._pending, call, work), done))

    def run_shared[T](self, start: Callable[[Call], Pending[T]]) -> T:
        """Runs a call as `run` does, but starts it between two steps of the other shared calls."""
        call = Call()
        done = threading.Lock()
        job = functools.partial(self._pending.start, call, start, done)
        return self._wait(call, done, (job, None))

    def _wait(self, call: Call, done: threading.Lock, job: tuple[Any, Any]) -> Any:
        done.acquire()
        try:
            self._jobs.put(job)
            done.acquire()
            return call.result()
        except BaseException:
            call.abandoned = True
            self._jobs.put((call.undo, None))
            raise


def _alone(pending: _PendingCalls, call: Call, work: Callable[[Call], Any]) -> None:
    pending.finish()
    call.finish(lambda: work(call))


def _serve(jobs: queue.SimpleQueue[Any], pending: _PendingCalls) -> None:
    while True:
        while pending.calls and jobs.empty():
            pending.step()
        job, done = jobs.get()
        if job is None:
            return
        job()
        del job  # It would keep the call's pages, and its engine.
        if done:
            done.release()


def _stop(jobs: queue.SimpleQueue[Any], thread: threading.Thread) -> None:
    """Stops the thread. It also runs at exit, where a thread inside XLA would abort the process."""
    jobs.put((None, None))
    if thread is not threading.current_thread():
        thread.join()
