"""What several commands do alike."""

import argparse
import os
from collections.abc import Mapping
from typing import Any

from maxtext_vllm.config import Config, initialize


def settings_of(args: argparse.Namespace) -> Config:
    """An option is the setting of the same name."""
    options = {
        name: getattr(args, name, None) for name in ("load_parameters_path", "model_name", "dtype")
    }
    return initialize(args.settings, **{name: value for name, value in options.items() if value})


def print_table(rows: Mapping[str, Any]) -> None:
    width = max(map(len, rows))
    for name, value in rows.items():
        print(f"{name:{width}}  {value}")


def log_to_stderr() -> None:
    """vLLM logs to stdout, which is for a command's result. Call this before importing it."""
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
