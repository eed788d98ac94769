"""Makes the signals that end a run wait until the trainer holds a finished step."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

_WAITING = b"Stopping once the update or the checkpoint that has begun is complete.\n"


class Signals:
    """Each signal goes to the handler that it had, or else exits. Only the first counts.

    With `between_steps`, one takes effect only once the hosts `agree` on it.
    """

    def __init__(self, between_steps: bool = False) -> None:
        self._between_steps = between_steps
        self._agreed = False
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

    def agree(self, most: Callable[[int], int]) -> bool:
        """Takes on a signal that any host has got, and returns whether there is one."""
        if number := most(self._received or 0):
            self._received, self._agreed = number, True
        return self._agreed

    def release(self) -> None:
        """Stops holding signals back, and acts on the one that has come, if any.

        This also repeats a signal whose exception was lost, as one in a finalizer is.
        """
        self._held = False
        if self._received and (self._agreed or not self._between_steps):
            if not callable(handler := self._handlers.get(self._received)):
                sys.exit(128 + self._received)
            handler(self._received, None)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self._received:
            return
        self._received = number
        if self._held or self._between_steps:
            with contextlib.suppress(OSError):  # The terminal, or the pipe's reader, may be gone.
                os.write(2, _WAITING)  # The signal may have come within a write to sys.stderr.
        else:
            self.release()
