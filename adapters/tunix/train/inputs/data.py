"""Chooses the rows to train on, and those that are held out."""

import dataclasses
import hashlib
import itertools
import json
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from maxtext_vllm.adapters.tunix.train.inputs import files
from maxtext_vllm.adapters.tunix.train.inputs.prompts import PromptMaker, Row
from maxtext_vllm.adapters.tunix.train.inputs.settings import Settings
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError

logger = logging.getLogger(__name__)

HELD_OUT_SHARE = 0.05  # Of a dataset that has no test split, as in MaxText.


@dataclasses.dataclass(frozen=True)
class Data:
    training: list[Row]
    held_out: list[Row]

    def batch(self, step: int, size: int) -> list[int]:
        """Returns the row numbers of the batch after `step` steps. Epochs have the same order."""
        return [index % len(self.training) for index in range(step * size, (step + 1) * size)]


@dataclasses.dataclass(frozen=True)
class _Split:
    name: str
    title: str
    rows: Sequence[Any]
    order: np.ndarray


def load_data(
    settings: Settings,
    config: Config,
    tokenizer: Any,
    encode: Callable[[str], list[int]],
    limit: int,
) -> Data:
    """Returns every row that the run will use, so that a bad one is found at once.

    `limit` is the most tokens that a prompt may have.
    """
    make_row = PromptMaker(settings, config, tokenizer)
    training, testing = _splits(settings, config)
    left_out = {"long": 0, "held_out": 0}

    def usable(split: _Split, excluded: set[str]) -> Iterator[Row]:
        for index in split.order.tolist():
            row = make_row(split.rows[index], split.name, f"row {index + 1} of {split.title}")
            if len(encode(row.prompt)) > limit:
                left_out["long"] += 1
            elif row.prompt in excluded:
                left_out["held_out"] += 1
            else:
                yield row

    held_out: list[Row] = []
    if testing:
        end = settings.num_test_batches * (settings.eval_batch_size or settings.batch_size)
        first = settings.test_batch_start_index
        held_out = list(itertools.islice(usable(testing, set()), first, end))
    prompts = {row.prompt for row in held_out}
    rows = list(itertools.islice(usable(training, prompts), settings.training_rows))
    key = "max_prefill_predict_length" if config.prefill_limit else "max_target_length"
    if left_out["long"]:
        reason = f"{key} allows" if config.prefill_limit else "leave room for a completion"
        logger.warning(
            "Left out %d rows whose prompt is over the %d tokens that %s.",
            left_out["long"],
            limit,
            reason,
        )
    if left_out["held_out"]:
        logger.warning(
            "Left out %d training rows whose prompt is also held out.", left_out["held_out"]
        )
    longer = f" Or raise {key}." if left_out["long"] else ""
    if len(rows) < settings.training_rows:
        raise ConfigError(
            f"{training.title} has {len(rows)} rows to train on, and num_batches, batch_size and "
            f"train_fraction ask for {settings.training_rows}. Lower num_batches; num_epoch "
            f"repeats the data.{longer}"
        )
    if testing and not held_out:
        raise ConfigError(
            f"{testing.title} has no row to evaluate on. Check test_batch_start_index, which "
            f"counts rows, or set num_test_batches=0.{longer}"
        )
    _require_same_columns(rows)
    _require_same_columns(held_out)
    return Data(rows, held_out)


def digest(rows: Iterable[Row]) -> str:
    content = json.dumps([(row.prompt, row.columns) for row in rows], sort_keys=True, default=repr)
    return hashlib.sha256(content.encode()).hexdigest()[:16]


def _require_same_columns(rows: list[Row]) -> None:
    """Raises unless all rows have the same columns.

    A reward function would get None for the answer that a row lacks, and score it 0.
    """
    names = {name for row in rows for name in row.columns}
    for row in rows:
        if missing := names - row.columns.keys():
            raise ConfigError(
                f"{row.place} lacks {min(missing)!r}, which other rows have. Add it, as null if "
                "it has no value."
            )


def _splits(settings: Settings, config: Config) -> tuple[_Split, _Split | None]:
    def split(name: str, title: str, rows: Sequence[Any]) -> _Split:
        order = np.arange(len(rows))
        if settings.enable_data_shuffling:
            np.random.default_rng(settings.data_shuffle_seed).shuffle(order)
        return _Split(name, title, rows, order)

    def read(key: str, wanted: str, required: bool = True) -> _Split | None:
        value = getattr(settings, key)
        if key.startswith("hf_") or files.is_file_name(value):
            return split(settings.dataset_name or value, value, files.read_files(value, key))
        splits = files.read_splits(value, key, settings.hf_subset, config.token)
        if wanted in splits:
            return split(value, f"{value} ({wanted})", splits[wanted])
        if required:
            raise ConfigError(
                f"{value} has no split {wanted!r}. Set train_split and eval_split to one of "
                f"{', '.join(splits)}."
            )
        return None

    key = "hf_train_files" if settings.hf_train_files else "dataset_name"
    training = read(key, settings.train_split) if getattr(settings, key) else None
    if training is None:
        raise ConfigError("Set dataset_name: a JSONL, JSON, CSV or Parquet file, or a hub name.")
    if not settings.num_test_batches:
        return training, None
    testing = None
    if settings.hf_eval_files:
        testing = read("hf_eval_files", settings.eval_split)
    elif settings.eval_dataset_name not in (None, settings.dataset_name):
        testing = read("eval_dataset_name", settings.eval_split)
    elif settings.dataset_name and not files.is_file_name(settings.dataset_name):
        testing = read("dataset_name", settings.eval_split, required=settings.eval_split != "test")
    if testing:
        return training, testing
    kept = len(training.order) - math.ceil(len(training.order) * HELD_OUT_SHARE)
    return (
        dataclasses.replace(training, order=training.order[:kept]),
        dataclasses.replace(training, order=training.order[kept:]),
    )
