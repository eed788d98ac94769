"""Reads a dataset from files or from the Hugging Face hub, and holds none of it in memory.

JSON and CSV are read by the standard library. Arrow would guess types, and so turn the answer
"007" into 7 and "2020-01-01" into a date.
"""

import csv
import glob
import itertools
import json
import re
import sqlite3
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from maxtext_vllm.errors import ConfigError

_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")
_DELIMITERS = "\t;,"  # The later ones are the likelier within a column's name.
_NO_DELIMITER = "\x1f"  # With one column, a comma is part of the value.


class _Table(Sequence[Any]):
    """Rows as JSON, in a temporary database on disk."""

    def __init__(self, rows: Iterable[str]) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute("create table rows (json)")
        self._length = self._database.executemany("insert into rows values (?)", zip(rows)).rowcount

    def __len__(self) -> int:
        return max(self._length, 0)

    def __getitem__(self, index: Any) -> Any:
        query = "select json from rows where rowid = ?"
        return json.loads(self._database.execute(query, [index + 1]).fetchone()[0])

    def __iter__(self) -> Iterator[Any]:
        return (json.loads(text) for (text,) in self._database.execute("select json from rows"))


def is_file_name(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def _matches(pattern: str) -> list[Path]:
    path = Path(pattern).expanduser()
    return [path] if path.exists() else sorted(map(Path, glob.glob(str(path))))


def folders_of(name: str) -> tuple[Path, ...]:
    """Returns the folders in which a dataset's relative paths start. One on the hub has none."""
    return tuple(
        dict.fromkeys(p.absolute() if p.is_dir() else p.absolute().parent for p in _matches(name))
    )


def read_files(pattern: str, key: str, encoding: str | None) -> Sequence[Any]:
    """Returns the rows in `pattern`, a file's path or a glob, given as the setting `key`."""
    paths = _matches(pattern)
    if not paths:
        raise ConfigError(f"Found no file for {key}={pattern!r}. Give its path from {Path.cwd()}.")
    if all(path.suffix.lower() == ".parquet" for path in paths):
        return _load_dataset(key, pattern, "parquet", data_files=list(map(str, paths)))["train"]
    return _Table(row for path in paths for row in _read_text(path, encoding))


def read_splits(name: str, key: str, subset: str | None, token: str | None) -> dict[str, Any]:
    """Returns the splits of a dataset on the hub, or in a folder that is laid out like one."""
    folder = Path(name).expanduser()
    return _load_dataset(key, name, str(folder) if folder.is_dir() else name, subset, token=token)


def _load_dataset(key: str, value: str, *arguments: Any, **options: Any) -> dict[str, Any]:
    import datasets

    try:
        splits = dict(datasets.load_dataset(*arguments, **options))
    except Exception as error:  # Each format and file system has errors of its own.
        raise ConfigError(
            f"Cannot load {key}={value!r}: {error.__cause__ or error}\nGive a dataset on the hub, "
            f"with its hf_subset; or a file that ends in one of {', '.join(_SUFFIXES)}."
        ) from None
    for feature in (each for split in splits.values() for each in split.info.features.values()):
        _leave_undecoded(feature)
    return splits


def _leave_undecoded(feature: Any) -> None:
    """Has `datasets` give an image's bytes or path. To decode one, it would fetch an address."""
    import datasets

    if isinstance(feature, datasets.Image):
        feature.decode = False
    elif isinstance(feature, dict):
        for inner in feature.values():
            _leave_undecoded(inner)
    elif hasattr(feature, "feature"):
        _leave_undecoded(feature.feature)


def _read_text(path: Path, encoding: str | None) -> Iterator[str]:
    """Yields each row as JSON."""
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".tsv", ".json", ".jsonl"):
        raise ConfigError(f"{path} is not JSON or CSV. Name files of one kind.")
    with path.open("rb") as start:
        encoding = encoding or json.detect_encoding(start.read(4))
    try:
        with path.open(encoding=encoding, newline="") as file:
            yield from _json_rows(file, path) if "json" in suffix else _csv_rows(file, path)
    except (UnicodeError, LookupError) as error:
        raise ConfigError(
            f"Cannot read {path}: {error}. A file does not say which code page it is in. Save it "
            "as UTF-8, or name the code page, as in dataset_encoding=cp1252."
        ) from None


def _json_rows(file: TextIO, path: Path) -> Iterator[str]:
    lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
    for index, (number, line) in enumerate(lines):
        if not index and line.lstrip().startswith("["):
            yield from map(json.dumps, _parsed(line + file.read(), path, number))
            return
        _parsed(line.rstrip(), path, number)
        yield line


def _parsed(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"Line {line + error.lineno - 1} of {path} is not valid JSON: {error.msg}. Write one "
            "object a line, or one list of objects."
        ) from None


def _csv_rows(file: TextIO, path: Path) -> Iterator[str]:
    csv.field_size_limit(sys.maxsize)
    before = 0
    for first in file:  # Excel names its delimiter in a line of its own, if asked to.
        if first.strip(f"{_DELIMITERS} \r\n") and not re.fullmatch(r'"?sep=."?\s*', first):
            break
        before += 1
    else:
        return
    unquoted = re.sub(r'"[^"]*"', "", first)
    delimiter = next((each for each in _DELIMITERS if each in unquoted), _NO_DELIMITER)
    # A space after a comma is part of a value, unless the header shows it to be layout.
    spaced = f"{delimiter} " in unquoted
    lines = itertools.chain([first], file)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    try:
        header = next(reader)
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise ConfigError(f"{path} has two columns named {twice[0]!r}. Rename one.")
        for fields in reader:
            if not "".join(fields).strip():  # A spreadsheet writes the rows that were emptied.
                continue
            if len(fields) != len(header):
                raise csv.Error(f"it has {len(fields)} fields, and the header {len(header)}")
            yield json.dumps(dict(zip(header, fields, strict=True)))
    except csv.Error as error:
        raise ConfigError(
            f"Line {before + reader.line_num} of {path} is not valid CSV: {error}. Check its "
            "quotes, and put them around a value that holds the delimiter."
        ) from None
