"""Makes the cause of a failed start the last thing that vLLM prints.

An engine's process logs its error and exits, and the front end says only to "see root cause
above". This can go when vLLM sends the error to the front end.
"""

import atexit
import logging
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import pydantic

from maxtext_vllm.compat.patch import patch
from maxtext_vllm.errors import ConfigError, WeightsError

_REPORT = "MAXTEXT_VLLM_START_REPORT"  # The file in which an engine leaves its error.


class EngineStartError(RuntimeError):
    """vLLM raises a `RuntimeError` here too."""


def carry_engine_errors() -> None:
    from vllm.v1.engine import utils

    logging.getLogger("vllm.v1.engine.core").addFilter(_report)

    @patch(utils.CoreEngineProcManager, "__init__")
    def start_with_report(start: Any, self: Any, *arguments: Any, **options: Any) -> None:
        # It is deleted with the manager.
        self.start_report = tempfile.NamedTemporaryFile(prefix="maxtext-vllm-")  # noqa: SIM115
        os.environ[_REPORT] = self.start_report.name
        try:
            start(self, *arguments, **options)
        finally:
            del os.environ[_REPORT]

    @patch(utils, "wait_for_engine_startup")
    def wait_for_report(wait: Any, *arguments: Any, **options: Any) -> None:
        try:
            wait(*arguments, **options)
        except RuntimeError:
            manager = (options.get("launch") or arguments[-1]).engine_manager
            report = getattr(manager, "start_report", None)
            if report and (cause := Path(report.name).read_text("utf-8")):
                raise EngineStartError(f"The engine did not start. {cause}") from None
            raise


def _report(record: logging.LogRecord) -> bool:
    if record.msg == "EngineCore failed to start." and record.exc_info and _REPORT in os.environ:
        error = record.exc_info[1]
        assert error is not None
        cause = _plain_message(error) or f"{type(error).__name__}: {error}"
        Path(os.environ[_REPORT]).write_text(cause, "utf-8", errors="replace")
    return True


def print_error_last() -> None:
    """For a command. Bad input needs no traceback, and the log of the shutdown comes first."""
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
