"""`maxtext-vllm evaluate`."""

import argparse
import json
from pathlib import Path
from typing import Any

from maxtext_vllm.adapters.cli.shared import print_table
from maxtext_vllm.adapters.cli.train import start_devices
from maxtext_vllm.adapters.tunix.train import processes
from maxtext_vllm.adapters.tunix.train.settings.rl import read_settings
from maxtext_vllm.config.arguments import typed_arguments
from maxtext_vllm.errors import ConfigError, optional_import


def run(args: argparse.Namespace) -> None:
    settings, config = read_settings(args.settings)
    # A run's file names the model that it started from. That gives way, with its checkpoint.
    typed = typed_arguments(args.settings)
    if sampling := [key for key in typed if key.startswith("decode_sampling_")]:
        raise ConfigError(f"{sampling[0]} is for training. Use eval_sampling_strategy.")
    named = {"load_parameters_path": typed.get("load_parameters_path") or None}
    config = config.model_copy(update=named | {"hf_model_name": args.model})
    out = args.completions and Path(args.completions).expanduser()
    if out and (out.exists() or not out.parent.is_dir()):
        raise ConfigError(f"--completions {out} must be a new file, in a folder that exists.")
    start_devices(settings)
    report, episodes = optional_import("adapters.tunix.train.rl.evaluate").evaluate(
        settings, config
    )
    if out and processes.is_first():
        out.write_text("".join(json.dumps(each.listed, default=repr) + "\n" for each in episodes))
    if args.json:
        print(json.dumps(report))
        return
    rows = report["rewards"] | {"Their sum": report["reward"]} if len(report["rewards"]) > 1 else {}
    rows = rows or {next(iter(report["rewards"])): report["reward"]}
    rows |= {"Best pass": report["best"]} if "best" in report else {}
    print_table({name: _shown(each) for name, each in rows.items()})


def _shown(estimate: dict[str, Any]) -> str:
    if estimate["mean"] is None:
        return "None for every prompt"
    interval = "" if estimate["low"] is None else "95% interval {low:.3f} to {high:.3f}, "
    return f"{{mean:.3f}}  ({interval}{{prompts}} prompts)".format(**estimate)
