"""`vllm run-batch` checks each line of its file as the server checks a body."""

import argparse
import functools
import json
from typing import Any

from fastapi import HTTPException
from vllm.exceptions import VLLMValidationError

from maxtext_vllm.adapters.vllm.server import front_end, http_guard
from maxtext_vllm.adapters.vllm.server.access import LOOPBACK
from maxtext_vllm.compat.vllm import hooks
from maxtext_vllm.compat.vllm.front_end import run_batch

_EVERY_INTERFACE = "0.0.0.0"


def prepare_batch(args: argparse.Namespace) -> None:
    """Installs the checks of `run-batch`, and keeps its metrics on loopback by default.

    The metrics are served on `url` or on `host`, depending on how it was started.
    """
    given = None if args.url == _EVERY_INTERFACE else args.url
    args.host = args.url = args.host or given or LOOPBACK
    _install()


@functools.cache
def _install() -> None:
    front_end.prepare()
    run_batch.check_each_line(_check)


def _check(route: str, body: Any) -> None:
    try:
        http_guard.check_body(json.dumps(body).encode(), route, hooks.last_config())
    except HTTPException as error:
        raise VLLMValidationError(error.detail) from None
