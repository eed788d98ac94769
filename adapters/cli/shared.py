"""What several commands do alike."""

import argparse
import os
from collections.abc import Mapping
from typing import Any

from maxtext_vllm.config import Config, initialize


def settings_of(args: argparse.Namespace) -> Config:
    """Returns the command's settings. An option sets the setting of the same name."""
    names = "load_parameters_path", "model_name", "dtype", "seed", "use_tunix"
    options = {name: getattr(args, name, None) for name in names}
    return initialize(args.settings, **{k: v for k, v in options.items() if v not in (None, "")})


def print_table(rows: Mapping[str, Any]) -> None:
    width = max(map(len, rows))
    for name, value in rows.items():
        print(f"{name:{width}}  {value}")


def log_to_stderr() -> None:
    """vLLM logs to stdout, which is for a command's result. Call this before importing it."""
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
