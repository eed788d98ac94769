"""Ctrl-C, at a chosen moment."""

import contextlib
import signal
import sys


@contextlib.contextmanager
def after(seconds):
    """A real signal, unless the block ends first."""
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, max(seconds, 1e-6))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


@contextlib.contextmanager
def at_line(count):
    """Before the package runs its `count`th line on this thread."""

    def trace(frame, event, argument):
        nonlocal count
        if not frame.f_globals.get("__name__", "").startswith("maxtext_vllm"):
            return None
        count -= event == "line"
        if count == 0:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)
