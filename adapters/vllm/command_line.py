"""What this package changes in vLLM's commands."""

import argparse
import functools
import os
import sys
from pathlib import Path

from maxtext_vllm.compat import vllm_parser

_PATH_ARGUMENTS = ("model_tag", "model", "tokenizer", "hf_config_path")
_MIDDLEWARE = (
    "maxtext_vllm.adapters.vllm.http_guard.Guard",
    "maxtext_vllm.compat.failed_requests.ReportsFailures",
    "maxtext_vllm.compat.stopping.FailWhatIsLeft",
)


def adapt(parser: argparse.ArgumentParser) -> None:
    _adapt_process()
    vllm_parser.set_type(parser, _PATH_ARGUMENTS, _model_path)
    vllm_parser.add_middleware(parser, _MIDDLEWARE)
    # vLLM has dropped this flag, which is now its default. MaxText's tutorial still has it.
    vllm_parser.add_opposite(parser, "enable_log_requests", "--disable-log-requests")


@functools.cache
def _adapt_process() -> None:
    from maxtext_vllm.compat import start_errors
    from maxtext_vllm.compat.stopping import heed_signals_while_starting

    heed_signals_while_starting()
    program = Path(sys.argv[0])
    if program.name == "vllm" or "vllm/entrypoints" in program.as_posix():
        start_errors.print_error_last()


def _model_path(text: str) -> str | None:
    return None if text in ("", "None") else os.path.expanduser(text)
