"""Makes SIGTERM and Ctrl-C wait while the trainer's state is not that of a finished step."""

import os
import signal
from collections.abc import Callable
from types import FrameType
from typing import Any

_WAITING = b"Stopping once the update or the checkpoint that has begun is complete.\n"


class Signals:
    """Each signal still goes to the handler that it had, which raises. Only the first counts."""

    def __init__(self) -> None:
        self._handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
        self._received: int | None = None
        self._held = False

    def watch(self) -> None:
        for number in signal.SIGINT, signal.SIGTERM:
            if callable(handler := signal.getsignal(number)):
                self._handlers[number] = handler
                signal.signal(number, self._receive)

    def unwatch(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def hold(self) -> None:
        self._held = True

    def release(self) -> None:
        """This also repeats a signal whose exception was lost, as one in a finalizer is."""
        self._held = False
        if self._received:
            self._handlers[self._received](self._received, None)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self._received:
            return
        self._received = number
        if self._held:
            os.write(2, _WAITING)  # The signal may have come within a write to sys.stderr.
        else:
            self.release()
