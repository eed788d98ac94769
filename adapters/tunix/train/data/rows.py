"""Chooses the rows to train on, and those that are held out.

The first rows are prepared at once. Any further ones are only checked, and are prepared as the run
reaches them, so that a large dataset starts about as fast as a small one.
"""

import array
import collections
import dataclasses
import hashlib
import itertools
import json
import logging
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from PIL import Image

from maxtext_vllm.adapters.tunix.train.data import files
from maxtext_vllm.adapters.tunix.train.data.pictures import USUAL_COLUMN, Origin
from maxtext_vllm.adapters.tunix.train.settings.common import Settings
from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError

logger = logging.getLogger(__name__)

HELD_OUT_SHARE = 0.05  # Of a dataset that has no test split, as in MaxText.
PREPARED_ROWS = 4096
_HELD_OUT = "whose prompt is also held out"


class Prepared(Protocol):
    @property
    def key(self) -> Hashable:
        """Returns what may not be both trained on and held out."""

    @property
    def content(self) -> Any:
        """Returns what a resumed run must find unchanged."""


class Maker[T: Prepared](Protocol):
    """Turns a row's columns into what a trainer takes. An error names the row by `place`."""

    @property
    def too_long(self) -> str:
        """Describes the rows that are left out, after the words "Left out 3 rows"."""

    def __call__(self, columns: Any, dataset: str, place: str, origin: Origin) -> T | None:
        """Returns None for a row that is too long."""

    def check(self, columns: Any, dataset: str, place: str, origin: Origin) -> None:
        """Raises for a bad row, as far as that takes no tokenizer."""


@dataclasses.dataclass(frozen=True)
class Split:
    name: str
    title: str
    rows: Sequence[Any]
    order: np.ndarray
    origin: Origin = dataclasses.field(default_factory=Origin)

    def row(self, index: int) -> tuple[Any, str, str, Origin]:
        return self.rows[index], self.name, self.place(index), self.origin

    def place(self, index: int) -> str:
        return f"row {index + 1} of {self.title}"


class Rows[T: Prepared]:
    """Up to `most` usable rows of a split, in its order, of which `first` are already prepared."""

    def __init__(
        self,
        split: Split,
        make: Maker[T],
        most: int | None = None,
        excluded: Iterable[T] = (),
        prepared: int | None = PREPARED_ROWS,
    ) -> None:
        self._split = split
        self._make = make
        self._excluded = {row.key for row in excluded}
        self._left_out: collections.Counter[str] = collections.Counter()
        self._usable = self._scan()
        self._later = array.array("q")
        most = len(split.order) if most is None else most
        self.first = [row for _, row in itertools.islice(self._usable, min(prepared or most, most))]
        unseen = len(split.order) - len(self.first) - self._left_out.total()
        self._length = min(most, len(self.first) + unseen)
        self.has_long_rows = make.too_long in self._left_out
        for reason, count in self._left_out.items():
            among = f", among the first {prepared:,}" if self.is_lazy else ""
            logger.warning("Left out %d rows %s%s.", count, reason, among)
        self._digest = hashlib.sha256(_as_json([row.content for row in self.first]))
        for index, columns in enumerate(split.rows if self.is_lazy else ()):
            make.check(columns, split.name, split.place(index), split.origin)
            self._digest.update(_as_json(columns, _digest_of_bytes))

    def __len__(self) -> int:
        return self._length

    @property
    def is_lazy(self) -> bool:
        return len(self.first) < len(self)

    @property
    def digest(self) -> str:
        return self._digest.hexdigest()[:16]

    def _scan(self) -> Iterator[tuple[int, T]]:
        for index in map(int, self._split.order):
            row = self._make(*self._split.row(index))
            if row is not None and row.key not in self._excluded:
                yield index, row
            else:
                self._left_out[self._make.too_long if row is None else _HELD_OUT] += 1

    def __getitem__(self, number: int) -> T:
        """Counts on through the epochs. The first rows stand in for unusable later ones."""
        number %= len(self)
        if missing := max(number + 1 - len(self.first) - len(self._later), 0):
            before = set(self._left_out)
            self._later.extend(index for index, _ in itertools.islice(self._usable, missing))
            for reason in self._left_out.keys() - before:
                logger.warning("Leaving out rows %s.", reason)
        number %= len(self.first) + len(self._later)
        if number < len(self.first):
            return self.first[number]
        row = self._make(*self._split.row(self._later[number - len(self.first)]))
        return self.first[number % len(self.first)] if row is None else row

    def batch(self, step: int, size: int, end: int | None = None) -> list[T]:
        """Returns the rows of a step, which counts from 1. Epochs have the same order."""
        return [self[n] for n in range((step - 1) * size, min(step * size, end or step * size))]


def digest(rows: Iterable[Prepared]) -> str:
    return digest_of([row.content for row in rows])


def digest_of(value: Any) -> str:
    return hashlib.sha256(_as_json(value)).hexdigest()[:16]


def _described(value: Any) -> Any:
    """An image's `repr` has its address, which is another at each start."""
    if isinstance(value, Image.Image):
        return value.mode, value.size, _digest_of_bytes(value.tobytes())
    return repr(value)


def _digest_of_bytes(value: Any) -> Any:
    return hashlib.sha256(value).hexdigest() if isinstance(value, bytes) else _described(value)


def _as_json(value: Any, describe: Callable[[Any], Any] = _described) -> bytes:
    return json.dumps(value, sort_keys=True, default=describe).encode()


def read_splits(
    settings: Settings, config: Config, held_out: float = math.inf
) -> tuple[Split, Split | None]:
    """Returns the splits to train and to test on. At most `held_out` rows move to the second."""

    def split(name: str, title: str, rows: Sequence[Any], origin: Origin) -> Split:
        order = np.arange(len(rows), dtype=np.int32)
        if settings.enable_data_shuffling:
            np.random.default_rng(settings.data_shuffle_seed).shuffle(order)
        return Split(name, title, rows, order, origin)

    def read(key: str, wanted: str, column: str | None, required: bool = True) -> Split | None:
        value = getattr(settings, key)
        origin = Origin(column, files.folders_of(value))
        if key.startswith("hf_") or files.is_file_name(value):
            rows = files.read_files(value, key, settings.dataset_encoding)
            return split(settings.dataset_name or value, value, rows, origin)
        splits = files.read_splits(value, key, settings.hf_subset, config.token)
        if wanted in splits:
            return split(value, f"{value} ({wanted})", splits[wanted], origin)
        if required:
            raise ConfigError(
                f"{value} has no split {wanted!r}. Set train_split and eval_split to one of "
                f"{', '.join(splits)}."
            )
        return None

    key = "hf_train_files" if settings.hf_train_files else "dataset_name"
    column = settings.train_image_column
    training = read(key, settings.train_split, column) if getattr(settings, key) else None
    if training is None:
        raise ConfigError("Set dataset_name: a JSONL, JSON, CSV or Parquet file, or a hub name.")
    if not held_out:
        return training, None
    if settings.eval_image_column != USUAL_COLUMN:
        column = settings.eval_image_column
    testing = None
    if settings.hf_eval_files:
        testing = read("hf_eval_files", settings.eval_split, column)
    elif settings.eval_dataset_name not in (None, settings.dataset_name):
        testing = read("eval_dataset_name", settings.eval_split, column)
    elif settings.dataset_name and not files.is_file_name(settings.dataset_name):
        testing = read(
            "dataset_name", settings.eval_split, column, required=settings.eval_split != "test"
        )
    if testing:
        return training, testing
    if column != settings.train_image_column:
        raise ConfigError(
            "eval_image_column is for held-out data that has a file or split of its own. Unset it."
        )
    kept = len(training.order) - math.ceil(min(len(training.order) * HELD_OUT_SHARE, held_out))
    return (
        dataclasses.replace(training, order=training.order[:kept]),
        dataclasses.replace(training, order=training.order[kept:]),
    )
