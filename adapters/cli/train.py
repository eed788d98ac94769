"""`maxtext-vllm train-rl`, `train-sft`, `train-dpo` and `train-distill`."""

import argparse
import os

from maxtext_vllm.adapters.cli.shared import log_to_stderr
from maxtext_vllm.adapters.tunix.train import processes
from maxtext_vllm.adapters.tunix.train.folder import folder_of
from maxtext_vllm.adapters.tunix.train.settings import rl, supervised
from maxtext_vllm.adapters.tunix.train.settings.common import Settings
from maxtext_vllm.adapters.vllm.config import gpus
from maxtext_vllm.config import Config
from maxtext_vllm.errors import optional_import
from maxtext_vllm.runtime.memory import DEFAULT_SHARE
from maxtext_vllm.utils import host


def run(args: argparse.Namespace) -> None:
    settings: Settings
    config: Config
    if is_rl := args.command == rl.Settings.COMMAND:
        settings, config = rl.read_settings(args.settings)
    else:
        settings, config = supervised.read_settings(args.command, args.settings)
    folder_of(settings)  # Importing Tunix takes seconds.
    start_devices(settings)
    module = optional_import(f"adapters.tunix.train.{'rl' if is_rl else 'supervised'}.run")
    print(module.train(settings, config))


def start_devices(settings: Settings) -> None:
    """Does what must come before JAX starts, and before vLLM is imported."""
    log_to_stderr()
    if gpus.expects_gpu():
        gpus.size_trainers_pool(DEFAULT_SHARE)
    elif not host.on_tpu():
        host.share_one_heap()
    if not settings.debug:
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    processes.join(settings)
