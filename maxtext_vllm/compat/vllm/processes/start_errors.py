"""Makes the cause of a failed start the last thing that vLLM prints.

An engine's process logs its error and exits, and the front end says only to "see root cause
above". This can go when vLLM sends the error to the front end.
"""

import atexit
import logging
import os
import sys
import tempfile
import uuid
from pathlib import Path
from typing import Any

import pydantic

from maxtext_vllm.compat.patch import patch
from maxtext_vllm.errors import ConfigError, WeightsError

_REPORT = "MAXTEXT_VLLM_START_REPORT"  # In the name of the file for an engine's error.


class EngineStartError(RuntimeError):
    """The engine did not start. It is a `RuntimeError`, as vLLM's own error for that is."""


def carry_engine_errors() -> None:
    from vllm.v1.engine import utils

    logging.getLogger("vllm.v1.engine.core").addFilter(_report)

    os.environ.setdefault(_REPORT, uuid.uuid4().hex)

    @patch(utils, "wait_for_engine_startup")
    def wait_for_report(wait: Any, *arguments: Any, **options: Any) -> None:
        report = _report_file(os.getpid())
        report.touch(0o600)
        try:
            wait(*arguments, **options)
        except RuntimeError:
            if cause := report.exists() and report.read_text("utf-8"):
                raise EngineStartError(f"The engine did not start. {cause}") from None
            raise
        finally:
            report.unlink(missing_ok=True)  # Another thread's start may have ended first.


def _report_file(front_end: int) -> Path:
    """Returns the file in which an engine leaves its error for the process `front_end`.

    It exists while that process waits for its engines, which wait for it before they start.
    """
    return Path(tempfile.gettempdir(), f"maxtext-vllm-{os.environ[_REPORT]}-{front_end}")


def _report(record: logging.LogRecord) -> bool:
    failed = record.msg == "EngineCore failed to start." and record.exc_info and record.exc_info[1]
    if failed and (report := _report_file(os.getppid())).exists():
        cause = _plain_message(failed) or f"{type(failed).__name__}: {failed}"
        report.write_text(cause, "utf-8", errors="replace")
    return True


def print_error_last() -> None:
    """Has a command print the error for bad input with no traceback, after the shutdown's log."""
    usual_hook = sys.excepthook
    last_words: list[str] = []

    def hook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        if message := _plain_message(error):
            last_words.append(f"Error: {message}\n")
        else:
            usual_hook(kind, error, traceback)

    sys.excepthook = hook
    atexit.register(lambda: sys.stderr.write("".join(last_words)))


def _plain_message(error: BaseException) -> str | None:
    if isinstance(error, pydantic.ValidationError):  # vLLM's configs wrap what their checks raise.
        faults = ([*map(str, fault["loc"]), fault["msg"]] for fault in error.errors())
        return "\n".join(": ".join(parts).removeprefix("Value error, ") for parts in faults)
    return str(error) if isinstance(error, ConfigError | WeightsError | EngineStartError) else None
