"""A run's folder: what the run was started with, and what it has measured."""

import contextlib
import fcntl
import json
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etils import epath

from maxtext_vllm.adapters.tunix.train.settings import rl
from maxtext_vllm.adapters.tunix.train.settings.common import Settings
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.weights.hub import read_json
from maxtext_vllm.weights.maxtext.orbax_folders import RUN_CHECKPOINTS, RUN_RECORDS

logger = logging.getLogger(__name__)

METRICS = "metrics.jsonl"
SET_ASIDE = "metrics_interrupted.jsonl"
_LOCK = ".train_rl.lock"
_NEW_RUN = "Give another run_name to start a new run."
# What a run of `train-rl` trained with, if its record is from before the setting.
_UNRECORDED = {"kl_loss_mode": "kl", "prepared_rows": None, **rl.Options().model_dump()}


class RunFolder:
    """A run's folder. `history` has a line of metrics.jsonl for each step and each evaluation.

    Of several hosts, only one `writes`.
    """

    def __init__(self, path: epath.Path, settings: Settings, writes: bool = True) -> None:
        self.path = path
        self.is_local = _is_local(path)
        self.history = _read_lines(path / METRICS)
        self.recorded = read_record(path, settings)
        self.started = self.recorded.get("started", time.time())
        self._record = RUN_RECORDS[settings.COMMAND]
        self._despite = settings.resume_despite
        self._writes = writes
        self._flushed = len(self.history)

    def steps(self) -> list[dict[str, Any]]:
        return [line for line in self.history if "seconds" in line]

    def evaluations(self) -> list[dict[str, Any]]:
        return [line for line in self.history if "seconds" not in line]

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
        self.recorded |= json.loads(json.dumps(values)) | {"started": self.started}
        self.write(self._record, json.dumps(self.recorded, indent=2) + "\n")

    def rewind(self, step: int) -> None:
        """Sets aside the steps after a checkpoint, which are about to be taken again."""
        kept = [line for line in self.history if step and line["step"] <= step]
        if dropped := self.history[len(kept) :]:
            self.write(SET_ASIDE, _as_text(_read_lines(self.path / SET_ASIDE) + dropped))
        self.history, self._flushed = kept, len(kept)
        self.write(METRICS, _as_text(kept))

    def append(self, line: dict[str, Any]) -> None:
        self.history.append(line)
        if self.is_local:
            self.flush()

    def flush(self) -> None:
        """Stores the history, which a checkpoint must never be ahead of. A bucket cannot append."""
        new, self._flushed = self.history[self._flushed :], len(self.history)
        if new and self._writes and self.is_local:
            _write(Path(self.path, METRICS), "ab", _as_text(new).encode())
        elif new:
            self.write(METRICS, _as_text(self.history))

    def write(self, name: str, content: str | bytes) -> None:
        """Writes a file whole or not at all, wherever the process is killed."""
        if not self._writes:
            return
        data = content.encode() if isinstance(content, str) else content
        (path := self.path / name).parent.mkdir(exist_ok=True)
        if self.is_local:
            _write(partial := Path(path.parent, f".{path.name}.partial"), "wb", data)
            partial.replace(path)
        else:
            path.write_bytes(data)


def _write(path: Path, mode: str, data: bytes) -> None:
    with path.open(mode) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _is_local(path: Any) -> bool:
    return "://" not in str(path)


def read_record(path: epath.Path, settings: Settings) -> dict[str, Any]:
    """Returns what the run was started with. An earlier start that took no step binds nothing."""
    stepped = any("seconds" in line for line in _read_lines(path / METRICS))
    if stepped or any((path / RUN_CHECKPOINTS).glob("*")):
        unrecorded = _UNRECORDED if isinstance(settings, rl.Settings) else {}
        return unrecorded | read_json(path / RUN_RECORDS[settings.COMMAND])
    return {}


def folder_of(settings: Settings) -> epath.Path:
    """Returns the run's folder, and raises unless it is new, empty, or a run of this command."""
    base = settings.base_output_directory or "maxtext_output"
    if not _is_local(base) and not base.startswith(("gs://", "s3://")):
        raise ConfigError(f"base_output_directory={base!r} must be a folder, gs:// or s3://.")
    path = epath.Path(Path(base).expanduser().absolute() if _is_local(base) else base)
    path /= settings.run_name or ""
    record = RUN_RECORDS[settings.COMMAND]
    if path.exists() and not (path / record).exists():
        ours = {_LOCK, f".{record}.partial"}
        if not path.is_dir() or {child.name for child in path.iterdir()} - ours:
            raise ConfigError(f"{path} exists, and is not a run of {settings.COMMAND}. {_NEW_RUN}")
    return path


@contextlib.contextmanager
def opened(path: epath.Path, settings: Settings, writes: bool = True) -> Iterator[RunFolder]:
    """Opens a run's folder, and locks a local one. The lock ends with the process."""
    with contextlib.ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            if writes and _is_local(path):
                lock = stack.enter_context(Path(path, _LOCK).open("a"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(
                f"Another {settings.COMMAND} is running in {path}. {_NEW_RUN}"
            ) from None
        except OSError as error:
            raise ConfigError(
                f"Cannot write to {path}: {error.strerror or error}. Give another "
                "base_output_directory."
            ) from None
        yield RunFolder(path, settings, writes)


def _as_text(lines: list[dict[str, Any]]) -> str:
    return "".join(json.dumps(line) + "\n" for line in lines)


def _read_lines(path: epath.Path) -> list[dict[str, Any]]:
    """Returns the whole lines of a JSONL file, parsed.

    What follows the last newline was being written when the run was killed.
    """
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    try:
        return [json.loads(line) for line in lines]
    except ValueError as error:
        raise ConfigError(f"{path} is damaged: {error}. Remove the line that is no JSON.") from None
