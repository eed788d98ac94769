"""What this package changes in vLLM's commands."""

import argparse
import functools
import os
import sys
from pathlib import Path

from maxtext_vllm.compat.vllm.front_end import parser as vllm_parser

_PATH_ARGUMENTS = ("model_tag", "model", "tokenizer", "hf_config_path")
_DRAIN_SECONDS = 20  # vLLM would drop running requests. Kubernetes waits for 30.
# The last is the first to see a request.
_MIDDLEWARE = (
    "maxtext_vllm.adapters.vllm.server.front_end.PausesForUpdates",
    "maxtext_vllm.adapters.vllm.server.front_end.BlamesClient",
    "maxtext_vllm.adapters.vllm.server.http_guard.Guard",
    "maxtext_vllm.adapters.vllm.server.front_end.Prepares",
    "maxtext_vllm.adapters.vllm.server.access.RequiresKey",
)


def adapt(parser: argparse.ArgumentParser) -> None:
    _adapt_process()
    vllm_parser.set_type(parser, _PATH_ARGUMENTS, _model_path)
    vllm_parser.add_middleware(parser, _MIDDLEWARE)
    vllm_parser.set_default(parser, "shutdown_timeout", _DRAIN_SECONDS)
    # vLLM has dropped this flag, which is now its default. MaxText's tutorial still has it.
    vllm_parser.add_opposite(parser, "enable_log_requests", "--disable-log-requests")
    vllm_parser.after_parsing(parser, _complete)


def _complete(args: argparse.Namespace) -> None:
    """Completes the arguments of `vllm serve` and `vllm run-batch`.

    A user's own parser may have vLLM's engine arguments too, and is left alone.
    """
    # Not at the top: vLLM resolves its platform before its front ends can be imported.
    if hasattr(args, "middleware"):
        from maxtext_vllm.adapters.vllm.server import access

        access.choose_host(args)
    elif hasattr(args, "output_tmp_dir"):
        from maxtext_vllm.adapters.vllm.server import batches

        batches.prepare_batch(args)


@functools.cache
def _adapt_process() -> None:
    from maxtext_vllm.compat.vllm.processes import start_errors
    from maxtext_vllm.compat.vllm.processes.stopping import heed_signals_while_starting

    heed_signals_while_starting()
    program = Path(sys.argv[0])
    if program.name == "vllm" or "vllm/entrypoints" in program.as_posix():
        start_errors.print_error_last()


def _model_path(text: str) -> str | None:
    return None if text in ("", "None") else os.path.expanduser(text)
