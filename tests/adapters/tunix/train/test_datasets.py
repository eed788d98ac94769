"""Files as people save them, and datasets that are too large to prepare at once."""

import csv
import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maxtext_vllm.adapters.tunix.train.data.files import read_files
from maxtext_vllm.adapters.tunix.train.data.lengths import lengths_for
from maxtext_vllm.adapters.tunix.train.data.prompts import PromptMaker
from maxtext_vllm.adapters.tunix.train.data.rows import Rows, Split
from maxtext_vllm.adapters.tunix.train.settings.rl import read_settings
from maxtext_vllm.errors import ConfigError
from tests.helpers import models

CELLS = st.text(' ,;\t"\r\n\\é中\u2028007aN', max_size=8).map("x".__add__)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])


def read(path, data, encoding=None):
    path.write_bytes(data)
    rows = read_files(str(path), "dataset_name", encoding)
    assert [rows[n] for n in range(len(rows))] == list(rows)
    return list(rows)


@settings(max_examples=150)
@given(
    rows=st.lists(st.fixed_dictionaries({"prompt": CELLS, "a, b": CELLS}), max_size=3),
    delimiter=st.sampled_from(",;\t"),
    encoding=ENCODINGS,
    first=st.sampled_from(["", "\r\n", "sep={0}\r\n", "{0}\r\n"]),
    last=st.sampled_from(["", "{0}\r\n{0}\r\n", " \r\n"]),
)
def test_a_spreadsheets_file_is_a_clean_one(
    rows, delimiter, encoding, first, last, tmp_path_factory
):
    text = io.StringIO()
    writer = csv.DictWriter(text, ["prompt", "a, b"], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    whole = first.format(delimiter) + text.getvalue() + last.format(delimiter)
    assert read(tmp_path_factory.getbasetemp() / "a.csv", whole.encode(encoding)) == rows


@given(
    rows=st.lists(st.fixed_dictionaries({"prompt": CELLS}), min_size=1, max_size=3),
    encoding=ENCODINGS,
    as_list=st.booleans(),
)
def test_json_from_windows(rows, encoding, as_list, tmp_path_factory):
    lines = (json.dumps(row, ensure_ascii=False) for row in rows)
    text = json.dumps(rows, indent=1) if as_list else "\n\n".join(lines)
    data = text.replace("\n", "\r\n").encode(encoding)
    assert read(tmp_path_factory.getbasetemp() / "a.jsonl", data) == rows


def test_one_column_keeps_its_commas_and_a_long_cell_is_whole(tmp_path):
    prompts = ["Yes, or no; why?", "w" * 200_000]
    found = read(tmp_path / "a.csv", "\r\n".join(["prompt", *prompts]).encode())
    assert [row["prompt"] for row in found] == prompts


def test_a_code_page_is_never_guessed(tmp_path):
    data = "prompt\ncafé €\n".encode("cp1252")
    with pytest.raises(ConfigError, match="dataset_encoding=cp1252"):
        read(tmp_path / "a.csv", data)
    assert read(tmp_path / "a.csv", data, "cp1252") == [{"prompt": "café €"}]


@pytest.fixture
def rows_of(tmp_path):
    tokenizer = models.write_tokenizer(tmp_path)
    keys = read_settings(["", "max_prefill_predict_length=99"])

    def rows_of(columns, prepared, limit=8):
        maker = PromptMaker(*keys, tokenizer, limit)
        rows = Rows(Split("a", "a", columns, np.arange(len(columns))), maker, prepared=prepared)
        return rows, lengths_for(read_settings([""])[1], 4096, maker, rows.first)

    return rows_of


def test_rows_that_are_prepared_late_are_the_same(rows_of):
    columns = [{"prompt": f"w{n} " * (9 if n % 5 == 2 else 1)} for n in range(6, 46)]
    (late, _), (early, _) = rows_of(columns, 4), rows_of(columns, None)
    assert len(late.first) == 4 and len(early) == 32
    assert late.batch(3, 10) == early.batch(3, 10)  # As a resumed run asks.
    assert [late[n] for n in range(len(late))] == [early[n] for n in range(len(late))]
    assert rows_of([*columns[:-1], {"prompt": "w7"}], 4)[0].digest != late.digest


def test_a_late_row_may_be_the_longest(rows_of):
    rows, lengths = rows_of([{"prompt": "w6"}] * 9 + [{"prompt": "w7 " * 50}], 4, limit=4095)
    assert rows[9].length == 53 <= lengths.prompt < 200


@pytest.mark.parametrize("bad", [{"prompt": 7}, {"prompt": "w6", "more": 1}, ["w6"]])
def test_a_late_bad_row_is_named_at_the_start(bad, rows_of):
    with pytest.raises(ConfigError, match="row 31 of a"):
        rows_of([{"prompt": "w6"}] * 30 + [bad], 4)
