"""Makes the signals that end a run wait until the trainer holds a finished step."""

import contextlib
import os
import signal
import sys
from types import FrameType
from typing import Any

_WAITING = b"Stopping once the update or the checkpoint that has begun is complete.\n"


class Signals:
    """Each signal goes to the handler that it had, or else exits. Only the first counts."""

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._received: int | None = None
        self._held = False

    def watch(self) -> None:
        for number in signal.SIGHUP, signal.SIGINT, signal.SIGTERM:
            if (handler := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                self._handlers[number] = handler
                signal.signal(number, self._receive)

    def unwatch(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def hold(self) -> None:
        self._held = True

    def release(self) -> None:
        """Stops holding signals back, and acts on the one that has come, if any.

        This also repeats a signal whose exception was lost, as one in a finalizer is.
        """
        self._held = False
        if self._received:
            if not callable(handler := self._handlers[self._received]):
                sys.exit(128 + self._received)
            handler(self._received, None)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self._received:
            return
        self._received = number
        if self._held:
            with contextlib.suppress(OSError):  # The terminal, or the pipe's reader, may be gone.
                os.write(2, _WAITING)  # The signal may have come within a write to sys.stderr.
        else:
            self.release()
