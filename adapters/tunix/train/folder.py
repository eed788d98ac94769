"""A run's folder: what the run was started with, and what it has measured."""

import contextlib
import fcntl
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from maxtext_vllm.adapters.tunix.train.inputs.settings import Settings
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.weights.hub import read_json
from maxtext_vllm.weights.maxtext.run_record import CHECKPOINTS, RECORD

logger = logging.getLogger(__name__)

METRICS = "metrics.jsonl"
SET_ASIDE = "metrics_interrupted.jsonl"
_LOCK = ".train_rl.lock"
_NEW_RUN = "Give another run_name to start a new run."
# What a run trained with, if its record is from before the setting.
_UNRECORDED = {"kl_loss_mode": "kl"}


class RunFolder:
    """A run's folder. `history` has a line of metrics.jsonl for each step and each evaluation."""

    def __init__(self, path: Path, despite: list[str]) -> None:
        self.path = path
        self.history = _read_lines(path / METRICS)
        self._despite = despite
        self.recorded = read_record(path)

    def steps(self) -> list[dict[str, Any]]:
        return [line for line in self.history if "reward" in line]

    def evaluations(self) -> list[dict[str, Any]]:
        return [line for line in self.history if "held_out_reward" in line]

    def require_same(self, values: dict[str, Any]) -> None:
        """Raises unless `values` are as the run began, but for those in `resume_despite`."""
        given = json.loads(json.dumps(values))
        changes = {
            name: f"{name} was {self.recorded[name]!r} and is now {value!r}"
            for name, value in given.items()
            if self.recorded.get(name, value) != value
        }
        if not changes.keys() <= set(self._despite):
            raise ConfigError(
                f"{self.path} holds a run that differs: {'; '.join(changes.values())}. {_NEW_RUN} "
                f"To go on with this one anyway, add resume_despite={','.join(changes)}."
            )
        for change in changes.values():
            logger.warning("Resuming, though %s.", change)

    def record(self, values: dict[str, Any]) -> None:
        self.recorded |= json.loads(json.dumps(values))
        self.write(RECORD, json.dumps(self.recorded, indent=2) + "\n")

    def rewind(self, step: int) -> None:
        """Sets aside the steps after a checkpoint, which are about to be taken again."""
        kept = [line for line in self.history if step and line["step"] <= step]
        if dropped := self.history[len(kept) :]:
            with (self.path / SET_ASIDE).open("a") as file:
                file.write(_as_text(dropped))
        self.history = kept
        self.write(METRICS, _as_text(kept))

    def append(self, line: dict[str, Any]) -> None:
        self.history.append(line)
        with (self.path / METRICS).open("a") as file:
            file.write(_as_text([line]))
            file.flush()
            os.fsync(file.fileno())  # A checkpoint must never be ahead of its history.

    def write(self, name: str, content: str | bytes) -> None:
        """Writes a file whole or not at all, wherever the process is killed."""
        partial = self.path / f".{name}.partial"
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.path / name)


def read_record(path: Path) -> dict[str, Any]:
    """Returns what the run was started with. An earlier start that took no step binds nothing."""
    stepped = any("reward" in line for line in _read_lines(path / METRICS))
    if stepped or any((path / CHECKPOINTS).glob("*")):
        return _UNRECORDED | read_json(path / RECORD)
    return {}


def folder_of(settings: Settings) -> Path:
    """Returns the run's folder, and raises unless it is new, empty, or a run's."""
    base = settings.base_output_directory or "maxtext_output"
    if "://" in base:
        raise ConfigError(
            f"base_output_directory={base!r} is not a local folder. Give one, or mount the bucket."
        )
    path = (Path(base).expanduser() / (settings.run_name or "")).absolute()
    if path.exists() and not (path / RECORD).exists():
        ours = {_LOCK, f".{RECORD}.partial"}
        if not path.is_dir() or {child.name for child in path.iterdir()} - ours:
            raise ConfigError(f"{path} exists, and is not a run of train-rl. {_NEW_RUN}")
    return path


@contextlib.contextmanager
def opened(path: Path, despite: list[str]) -> Iterator[RunFolder]:
    """Opens and locks a run's folder. The lock ends with the process, however that ends."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = (path / _LOCK).open("a")
    except OSError as error:
        raise ConfigError(
            f"Cannot write to {path}: {error.strerror}. Give another base_output_directory."
        ) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"Another train-rl is running in {path}. {_NEW_RUN}") from None
        yield RunFolder(path, despite)


def _as_text(lines: list[dict[str, Any]]) -> str:
    return "".join(json.dumps(line) + "\n" for line in lines)


def _read_lines(path: Path) -> list[dict[str, Any]]:
    """Returns the whole lines of a JSONL file, parsed.

    What follows the last newline was being written when the run was killed.
    """
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    try:
        return [json.loads(line) for line in lines]
    except ValueError as error:
        raise ConfigError(f"{path} is damaged: {error}. Remove the line that is no JSON.") from None
