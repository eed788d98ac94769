"""Sends a run's figures to TensorBoard, and to Weights & Biases if that is asked for."""

import hashlib
import importlib.util
from collections.abc import Mapping
from typing import Any

from tunix.sft.metrics_logger import TensorboardBackend

from maxtext_vllm.adapters.tunix.train import processes
from maxtext_vllm.adapters.tunix.train.folder import RunFolder
from maxtext_vllm.adapters.tunix.train.settings.common import Settings
from maxtext_vllm.errors import ConfigError

TENSORBOARD = "tensorboard"


def require_installed(settings: Settings) -> None:
    if settings.enable_wandb and not importlib.util.find_spec("wandb"):
        raise ConfigError("enable_wandb needs the package wandb. Install it, or unset the key.")


class Logs:
    def __init__(self, folder: RunFolder, settings: Settings) -> None:
        self._board = self._wandb = None
        if settings.enable_tensorboard and processes.is_first():
            path = str(folder.path / TENSORBOARD)
            self._board = TensorboardBackend(path, flush_every_n_steps=settings.log_period)
        if settings.enable_wandb and processes.is_first():
            self._wandb = importlib.import_module("wandb").init(
                project=settings.wandb_project_name,
                name=settings.wandb_run_name or settings.run_name,
                id=hashlib.sha256(f"{folder.path}{folder.started}".encode()).hexdigest()[:16],
                resume="allow",
                dir=str(folder.path) if folder.is_local else None,
                config=folder.recorded,
            )
            self._wandb.define_metric("*", step_metric="step")  # Its own steps cannot go back.

    def scalar(self, name: str, value: Any, step: int) -> None:
        if self._board:
            self._board.log_scalar(name, value, step=step)
        if self._wandb:
            self._wandb.log({name: value, "step": step})

    def line(self, values: Mapping[str, Any], step: int, prefix: str = "run") -> None:
        """Logs each number in a line of metrics.jsonl."""
        for name, value in values.items():
            if isinstance(value, Mapping):
                self.line(value, step, f"{prefix}/{name}")
            elif value is not None and name != "step":
                self.scalar(f"{prefix}/{name}", value, step)

    def close(self) -> None:
        """Stops logging, since JAX goes on sending the figures of later runs in this process."""
        board, wandb, self._board, self._wandb = self._board, self._wandb, None, None
        if board:
            board.close()
        if wandb:
            wandb.finish()
