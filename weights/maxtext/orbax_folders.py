"""Finds the Orbax checkpoint under the path that a user gives. Nothing here imports JAX."""

import contextlib
import json
import logging
import os
import re
import string
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etils import epath

from maxtext_vllm.errors import WeightsError
from maxtext_vllm.weights.hub import read_json
from maxtext_vllm.weights.huggingface.tensor_files import refuse_lfs_pointer

logger = logging.getLogger(__name__)

RUN_CHECKPOINTS = "checkpoints/actor"
RUN_RECORDS = {f"train-{kind}": f"train_{kind}.json" for kind in ("rl", "sft", "dpo", "distill")}

_ITEMS = ("items", "model_params", "state", "pytree")
_STEP_FOLDERS = (RUN_CHECKPOINTS, "checkpoints", "actor", "")
_STEP = re.compile(r"(?:\w+_)?(\d+)")
_UNFINISHED = ".orbax-checkpoint-tmp"


def find_item(location: str | os.PathLike[str]) -> epath.Path:
    """Returns the folder of a complete item. `location` is an item, step or run folder."""
    text = os.fspath(location)
    if text.startswith("file://"):
        text = urllib.parse.unquote(text.removeprefix("file://"))
    path = epath.Path(text if "://" in text else Path(text).expanduser().absolute())
    if not path.is_dir():
        raise WeightsError(f"{path} is not a folder. Check load_parameters_path.")
    if item := _item_in(path):
        if not _finished(item):
            raise WeightsError(
                f"{item} is unfinished: its save never completed. Use an earlier step."
            )
        return item
    unfinished = []
    for folder in (path / name for name in _STEP_FOLDERS):
        unfinished += [child.name for child in _children(folder) if _UNFINISHED in child.name]
        for step in _steps(folder):
            if (item := _item_in(step)) and _finished(item):
                logger.info("The newest complete step in %s is %s.", folder, step.name)
                if unfinished:
                    logger.warning("Passed over unfinished steps: %s.", ", ".join(unfinished))
                return item
            unfinished.append(step.name)
    detail = f" These are unfinished: {', '.join(sorted(set(unfinished)))}." if unfinished else ""
    raise WeightsError(
        f"{path} holds no complete Orbax checkpoint.{detail} Give a run's folder, a step's, or the "
        f"folder in one that is named {' or '.join(_ITEMS[:3])}."
    )


def is_checkpoint_folder(folder: Path | None) -> bool:
    """Returns whether a folder has an Orbax checkpoint, whole or not, and no other weights."""
    if folder is None or any(folder.glob("*.safetensors*")):
        return False
    path = epath.Path(folder)
    steps = (step for name in _STEP_FOLDERS for step in _children(path / name))
    return any(map(_item_in, [path, *filter(lambda step: _STEP.match(step.name), steps)]))


def folder_with_config(checkpoint: Path) -> str | None:
    """Returns the folder with config.json, if any. `convert` puts it two levels above its item."""
    above = list(filter(is_checkpoint_folder, checkpoint.absolute().parents[:2]))
    above += [record.parent] if (record := run_record(checkpoint)) else []
    return next((str(p) for p in (checkpoint, *above) if (p / "config.json").is_file()), None)


def run_record(folder: Path) -> Path | None:
    """Returns the record of the run that is in this folder, or whose checkpoint the folder is."""
    for path in folder.absolute(), folder.resolve():
        steps = [each for each in (path, *path.parents[:2]) if each.match(RUN_CHECKPOINTS)]
        run = steps[0].parents[1] if steps else path
        if found := [run / name for name in RUN_RECORDS.values() if (run / name).is_file()]:
            return found[0]
    return None


def recorded_model(folder: Path) -> str | None:
    """Returns the model that a run's record names, if that alone gives its config and tokenizer.

    It is for a run that has no config.json of its own.
    """
    values = read_json(record) if (record := run_record(folder)) else {}
    others = map(values.get, ("hf_config_path", "tokenizer_path", "vllm_hf_overrides"))
    return None if any(others) else values.get("hf_model_name")


def step_number(folder: epath.Path) -> int | None:
    return int(match[1]) if (match := _STEP.fullmatch(folder.name)) else None


def step_metadata(step: epath.Path) -> dict[str, Any]:
    file = step / "_CHECKPOINT_METADATA"
    with reading(step, file.name):
        return json.loads(file.read_text()) if file.exists() else {}


@contextlib.contextmanager
def reading(path: epath.Path, name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, OSError) as error:
        for file in Path(str(path)).rglob("*"):
            if file.is_file():
                refuse_lfs_pointer(file)
        cause = str(error).split(" [")[0]
        raise WeightsError(
            f"{name} in {path} is missing, truncated or damaged. Copy the checkpoint again, or use "
            f"an earlier step. Cause: {cause}"
        ) from None


def _children(folder: epath.Path) -> list[epath.Path]:
    return list(folder.iterdir()) if folder.is_dir() else []


def _steps(folder: epath.Path) -> list[epath.Path]:
    """Returns the steps, newest first. Beside plain numbers, a name like `best_5000` is a copy."""
    numbered = [child for child in _children(folder) if step_number(child) is not None]
    steps = [child for child in numbered if child.name.isdecimal()]
    steps = steps or [child for child in numbered if _item_in(child)]
    if len({step.name.rstrip(string.digits) for step in steps}) > 1:
        names = ", ".join(sorted(step.name for step in steps))
        raise WeightsError(f"{folder} holds steps of several series: {names}. Name one of them.")
    return sorted(steps, key=lambda step: -(step_number(step) or 0))


def _finished(item: epath.Path) -> bool:
    """Returns whether an item's save completed.

    Orbax renames a folder when it is whole; where it cannot, it leaves a marker instead.
    """
    step = item.parent
    if _UNFINISHED in item.name or _UNFINISHED in step.name:
        return False
    if (item / "commit_success.txt").exists() or (step / "commit_success.txt").exists():
        return True
    return (
        "://" not in str(item) and step_metadata(step).get("commit_timestamp_nsecs", 1) is not None
    )


def _item_in(folder: epath.Path) -> epath.Path | None:
    candidates = (folder, *(folder / name for name in _ITEMS))
    return next((item for item in candidates if (item / "_METADATA").exists()), None)
