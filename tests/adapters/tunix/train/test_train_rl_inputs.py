"""What `train-rl` makes of data, rewards and its folder, before a weight is read."""

import csv
import json
import os
import re
import runpy
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from maxtext_vllm.adapters.tunix.train.folder import folder_of, opened
from maxtext_vllm.adapters.tunix.train.rewards.arguments import Completion
from maxtext_vllm.adapters.tunix.train.rewards.rewards import Rewards
from maxtext_vllm.adapters.tunix.train.settings.rl import read_settings
from tests.helpers import ROOT
from tests.helpers.rl_inputs import data_of, read
from tests.helpers.train_rl import ROWS, arguments, write_rows

EXAMPLE = ROOT / "examples/train_rl"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": "w6"}\n\n{"prompt": \n', "Line 3 of"),
        ("a.json", '[{"prompt": "w6"},\n{]', "Line 2 of"),
        ("a.jsonl", '"w6"\n', "row 1 of .* must be an object"),
        ("a.jsonl", '{"text": "w6"}\n', r"no column named prompt.*\['text'\]"),
        ("a.jsonl", '{"prompt": "w6"}\n{"prompt": null}\n', "The prompt of row 2 .* is None"),
        ("a.jsonl", '{"prompt": " "}\n', "The prompt of row 1"),
        ("a.jsonl", '{"prompt": [{"content": "w6"}]}\n', "a role and content"),
        ("a.jsonl", '{"prompt": "w6", "n": 1}\n{"prompt": "w7"}\n', "row 2 .* lacks 'n'"),
        ("a.jsonl", '{"prompt": "w6", "completions": 1}\n', "column 'completions'"),
        ("a.jsonl", "", "has 0 rows"),
        ("a.jsonl", '{"prompt": "\xff"}', "UTF-8"),
        ("a.csv", "prompt,word\nw6,w6\nw7,w7,w7\n", "Line 3 of .* 3 fields"),
        ("a.parquet", "no table", "Cannot load dataset_name"),
    ],
)
def test_bad_data(name, content, message, refusal, tmp_path):
    (tmp_path / name).write_bytes(content.encode("latin-1"))
    sizes = {"batch_size": 2, "num_batches": 1, "num_test_batches": 0}
    assert re.search(message, refusal(dataset_name=tmp_path / name, **sizes))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def low(:", "SyntaxError"),
        ("import absent_module", "No module named 'absent_module'"),
        ("def low(completions, answer): pass", "given prompt, word, .*argument: 'answer'"),
        ("def low(completions):\n  return [int(c) for c in completions]", 'reward.py", line 2'),
        ("def low(completions): return 1.0", "one number for each completion"),
        ("def low(completions): return [1.0]", "Given 4, it returned"),
        ("def low(completions): return [float('nan')] * 4", "finite numbers.* row "),
        ("def low(completions): return ['1'] * 4", "finite numbers"),
    ],
)
def test_a_bad_reward_function(code, message, refusal, tmp_path):
    (tmp_path / "reward.py").write_text(code)
    assert re.search(message, refusal(), re.DOTALL)


def test_a_folder_that_is_not_ours_is_left_alone(refusal, tmp_path):
    run = tmp_path / "runs/run"
    run.mkdir(parents=True)
    (run / "metrics.jsonl").write_text("mine")
    assert "is not a run of train-rl" in refusal()
    assert {path.name: path.read_text() for path in run.iterdir()} == {"metrics.jsonl": "mine"}
    assert "is not a run of train-rl" in refusal(run_name="run/metrics.jsonl")
    assert "Cannot write to" in refusal(run_name="run/metrics.jsonl/below")


def test_two_runs_do_not_share_a_folder(refusal, task):
    settings, _ = read(task)
    with opened(folder_of(settings), settings):
        assert "Another train-rl is running" in refusal()


def test_every_format_gives_the_values_as_written(task, tmp_path):
    answers = ["007", "2020-01-01", "NA", "1e3", 'a,"b"\n\u2028c']
    rows = [{"prompt": f"w{6 + n}", "answer": answer} for n, answer in enumerate(answers)]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps(r, ensure_ascii=False) for r in rows))
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=2), "utf-8-sig")
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    for name, part in {"a1": rows[:2], "a2": rows[2:]}.items():
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(part), tmp_path / f"{name}.parquet")
    options = {"batch_size": 1, "num_test_batches": 0, "enable_data_shuffling": False}
    for name in "a.jsonl", "a.json", "a.csv", "a*.parquet":
        data = data_of(task, dataset_name=tmp_path / name, **options)
        assert [row.columns for row in data.training.first] == rows


def test_a_dataset_that_is_laid_out_as_on_the_hub(task, tmp_path):
    folder = tmp_path / "dataset"
    folder.mkdir()
    write_rows(folder / "train.jsonl", ROWS[:20])
    write_rows(folder / "test.jsonl", ROWS[20:23])
    data = data_of(task, dataset_name=folder)
    assert {row.columns["word"] for row in data.held_out} == {"w26", "w27", "w28"}
    assert len(data.training) == 20


def test_no_held_out_prompt_is_trained_on(task, tmp_path):
    twice = write_rows(tmp_path / "twice.jsonl", ROWS[:40] * 2)
    data = data_of(task, dataset_name=twice, num_batches=17)
    assert len(data.held_out) == 4
    assert not {row.prompt for row in data.held_out} & {row.prompt for row in data.training.first}


def test_long_prompts_are_left_out_and_epochs_repeat(task, tmp_path):
    long = [{"prompt": "w6 " * 6, "word": "w6"}]
    file = write_rows(tmp_path / "long.jsonl", long * 9 + ROWS[:6])
    data = data_of(task, dataset_name=file, num_test_batches=0, num_batches=3, train_fraction=0.5)
    assert sorted(row.question for row in data.training.first) == sorted(
        r["prompt"] for r in ROWS[:6]
    )
    assert data.training.batch(2, 4) == [data.training.first[n] for n in (4, 5, 0, 1)]


def test_prompts_as_messages_as_plain_text_and_from_a_processor(task, tmp_path):
    def first(**changes):
        options = {"batch_size": 1, "num_batches": 1, "num_test_batches": 0}
        return data_of(task, **options, enable_data_shuffling=False, **changes).training[0]

    chat = write_rows(tmp_path / "chat.jsonl", [{"prompt": [{"role": "user", "content": "w9"}]}])
    assert first(dataset_name=chat, system_prompt="w8").prompt == "<s> w4 w8 w4 w9 w5"
    assert first(use_chat_template=False).prompt == "w6 w13"
    (tmp_path / "process.py").write_text(
        "def process_data(name, tokenizer, template, config, x):\n"
        "    return {'prompts': x['word'] + tokenizer.eos_token, 'n': config.rl.num_generations}"
    )
    row = first(dataset_processor_path=tmp_path / "process.py")
    assert (row.prompt, row.columns["n"]) == ("w6</s>", 4)


def test_a_reward_in_maxtexts_form_and_one_in_ours(task, tmp_path, monkeypatch):
    (tmp_path / "tiny_rewards.py").write_text(
        "import json\n"
        "def theirs(prompts, completions, answer, tmvp_config, **more):\n"
        "    assert more['question'] == ['w6'] * 2\n"
        "    right = (c in json.loads(a) for c, a in zip(completions, answer))\n"
        "    return [tmvp_config.reward_exact_answer * each for each in right]\n"
        "def ours(completions, answer, tests):\n"
        "    return [a + t.pop() for a, t in zip(answer, tests)]\n"
    )
    monkeypatch.chdir(tmp_path)
    keys = {
        "dataset_name": write_rows(
            tmp_path / "a.jsonl", [{"question": "w6", "answer": 12, "tests": [1, 2]}]
        ),
        "reward_functions": "tiny_rewards:theirs, tiny_rewards:ours",
        "reward_functions_path": "",
        "reward_exact_answer": 3,
        "batch_size": 1,
        "num_batches": 1,
        "num_test_batches": 0,
    }
    row = data_of(task, **keys).training[0]
    scores = Rewards(*read(task, **keys))([Completion(row, "12"), Completion(row, "1")], 0)
    assert [each.scores for each in scores.values()] == [[3, 0], [14, 14]]


def test_another_tunix_is_refused(task, tmp_path):
    (folder := tmp_path / "site/google_tunix-0.1.5.dist-info").mkdir(parents=True)
    (folder / "METADATA").write_text("Name: google-tunix\nVersion: 0.1.5\n")
    command = [Path(sys.executable).with_name("maxtext-vllm"), "train-rl", *arguments(task)]
    variables = os.environ | {"PYTHONPATH": str(folder.parent)}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 2 and "google-tunix==0.1.8" in done.stderr


def test_in_the_example_the_form_alone_earns_nothing():
    example = runpy.run_path(str(EXAMPLE / "counting.py"))
    rows = example["rows"]()
    answers = [row["answer"] for row in rows]
    assert example["correct"]([f"{answer}." for answer in answers], answers) == [1] * len(rows)
    assert max(Counter(answers).values()) / len(rows) < 0.002
    for place in 1, 2:
        assert not any(example["correct"]([row["prompt"].split()[place] for row in rows], answers))
    settings, _ = read_settings(["", EXAMPLE / "rl.yml"])
    assert settings.reward_functions == ["correct"]
