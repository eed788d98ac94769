"""`maxtext-vllm decode`."""

import argparse
import os

from maxtext_vllm.adapters.cli.shared import settings_of


def run(args: argparse.Namespace) -> None:
    config = settings_of(args)
    os.environ.setdefault(
        "VLLM_LOGGING_STREAM", "ext://sys.stderr"
    )  # The text alone goes to stdout.
    from maxtext_vllm.adapters.vllm.decode import decode

    print(decode(config))
