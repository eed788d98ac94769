"""Reads a dataset from files or from the Hugging Face hub.

JSON and CSV are read by the standard library. Arrow would guess types, and so turn the answer
"007" into 7 and "2020-01-01" into a date.
"""

import csv
import glob
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from maxtext_vllm.errors import ConfigError

_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")


def is_file_name(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def read_files(pattern: str, key: str) -> Sequence[Any]:
    """Returns the rows in `pattern`, a file's path or a glob, given as the setting `key`."""
    path = Path(pattern).expanduser()
    paths = [path] if path.is_file() else sorted(map(Path, glob.glob(str(path))))
    if not paths:
        raise ConfigError(f"Found no file for {key}={pattern!r}. Give its path from {Path.cwd()}.")
    if all(path.suffix.lower() == ".parquet" for path in paths):
        return _load_dataset(key, pattern, "parquet", data_files=list(map(str, paths)))["train"]
    return [row for path in paths for row in _read_text(path)]


def read_splits(name: str, key: str, subset: str | None, token: str | None) -> dict[str, Any]:
    """Returns the splits of a dataset on the hub, or in a folder that is laid out like one."""
    folder = Path(name).expanduser()
    return _load_dataset(key, name, str(folder) if folder.is_dir() else name, subset, token=token)


def _load_dataset(key: str, value: str, *arguments: Any, **options: Any) -> dict[str, Any]:
    import datasets

    try:
        return dict(datasets.load_dataset(*arguments, **options))
    except Exception as error:  # Each format and file system has errors of its own.
        raise ConfigError(
            f"Cannot load {key}={value!r}: {error.__cause__ or error}\nGive a dataset on the hub, "
            f"with its hf_subset; or a file that ends in one of {', '.join(_SUFFIXES)}."
        ) from None


def _read_text(path: Path) -> list[Any]:
    suffix = path.suffix.lower()
    try:
        if suffix in (".csv", ".tsv"):
            return list(_csv_rows(path, "," if suffix == ".csv" else "\t"))
        if suffix not in (".json", ".jsonl"):
            raise ConfigError(f"{path} is not JSON or CSV. Name files of one kind.")
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(f"Cannot read {path}: {error}. Save it as UTF-8.") from None
    if suffix == ".json" and text.lstrip().startswith("["):
        return list(_parsed(text, path, 1))
    lines = enumerate(text.split("\n"), 1)  # `splitlines` would also split within a string.
    return [_parsed(line, path, number) for number, line in lines if line.strip()]


def _parsed(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"Line {line + error.lineno - 1} of {path} is not valid JSON: {error.msg}. Write one "
            "object a line, or one list of objects in a .json file."
        ) from None


def _csv_rows(path: Path, delimiter: str) -> Iterator[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        # A space after a comma is part of a value, unless the header shows it to be layout.
        spaced = f"{delimiter} " in file.readline()
        file.seek(0)
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        try:
            header = next(reader, [])
            if twice := [name for name in header if name and header.count(name) > 1]:
                raise ConfigError(f"{path} has two columns named {twice[0]!r}. Rename one.")
            for fields in filter(any, reader):  # A spreadsheet writes the rows that were emptied.
                if len(fields) != len(header):
                    raise csv.Error(f"it has {len(fields)} fields, and the header {len(header)}")
                yield dict(zip(header, fields, strict=True))
        except csv.Error as error:
            raise ConfigError(
                f"Line {reader.line_num} of {path} is not valid CSV: {error}. Check its quotes, "
                f"and that its delimiter is {delimiter!r}."
            ) from None
