"""Which column `train-rl` takes for the prompt and for the answer, and the prompt's ids."""

import json

import pytest

from maxtext_vllm.adapters.tunix.train.data.prompts import PromptMaker
from maxtext_vllm.adapters.tunix.train.rewards.arguments import Completion
from maxtext_vllm.adapters.tunix.train.rewards.rewards import Rewards
from maxtext_vllm.adapters.tunix.train.rl.inputs import load_data
from maxtext_vllm.adapters.tunix.train.settings.rl import read_settings
from maxtext_vllm.errors import ConfigError
from tests.helpers import models
from tests.helpers.train_rl import arguments

REWARDS = """
import json
def maxtexts(completions, answer, tmvp_config):
    return [float(c in json.loads(a)) for c, a in zip(completions, answer)]
def named(completions, answer=None):
    return [float([c] == answer) for c in completions]
def unnamed(completions, **columns):
    return [float([c] == columns.get("answer")) for c in completions]
def form(completions, tmvp_config, **columns):
    return [float("answer" in columns)]
"""
MESSAGES = [{"role": "system", "content": "w100"}, {"role": "user", "content": "w6 w7"}]
REPLY = {"role": "assistant", "content": "w9"}


def scores(settings, row, *texts):
    results = Rewards(*settings)([Completion(row, text) for text in texts], 0)
    return [result.scores for result in results.values()]


@pytest.fixture
def tokenizer(tmp_path):
    return models.write_tokenizer(tmp_path)


@pytest.fixture
def read(tmp_path, tokenizer):
    """The settings and the first row, for a CSV file's text or for one JSON row."""

    def read(content, **keys):
        path = tmp_path / ("a.csv" if isinstance(content, str) else "a.jsonl")
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        (tmp_path / "rewards.py").write_text(REWARDS)
        keys |= {"hf_model_name": tmp_path, "dataset_name": path, "num_test_batches": 0}
        keys |= {"num_batches": 1, "reward_functions_path": tmp_path / "rewards.py"}
        settings, config = read_settings(["", *arguments(keys)])
        (row,) = load_data(
            settings, config, PromptMaker(settings, config, tokenizer, 32)
        ).training.first
        return settings, config, row

    return read


@pytest.mark.parametrize(
    ("columns", "keys", "prompt", "question"),
    [
        ({"problem": "w6 w7", "prompt": MESSAGES}, {}, "w100 w4 w6 w7", "w6 w7"),
        ({"question": "w6", "prompt": "w9 w6"}, {}, "w9 w6", "w6"),
        ({"problem": "w6", "prompt": None}, {}, "w6", "w6"),
        ({"problem": 17, "Prompt": "w6"}, {}, "w6", "w6"),
        ({"problem": "w6", "prompt": "w9"}, {"prompt_column": "problem"}, "w6", "w6"),
        ({"messages": [*MESSAGES, REPLY]}, {}, "w100 w4 w6 w7", MESSAGES),
        (f'prompt\n"{MESSAGES}"', {}, "w100 w4 w6 w7", MESSAGES),
        ({"text": "w6"}, {"prompt_column": "text"}, "w6", "w6"),
    ],
)
def test_the_prompts_column(read, columns, keys, prompt, question):
    *_, row = read(columns, **keys)
    assert (row.prompt, row.question) == (f"<s> w4 {prompt} w5", question)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"problem": "w6", "prompt": "w9"}, "prompt_column=prompt or prompt_column=problem"),
        ({"problem": "w6", "question": "w9"}, "problem and question, which differ"),
        ({"Prompt": "w6", "PROMPT": "w9"}, "could be prompt"),
        ("prompt,answer,answer\nw6,1,2\n", "two columns named 'answer'"),
    ],
)
def test_an_ambiguous_column_is_refused(read, content, message):
    with pytest.raises(ConfigError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("content", "answer"),
    [
        ("prompt, answer\nw6, w40\n", "w40"),
        ("Prompt,Answer\nw6,w40\n,\n", "w40"),
        ("prompt,answer \nw6, w40\n", " w40"),
        ({"prompt": "w6", "ANSWER": "w40"}, "w40"),
    ],
)
def test_every_form_of_reward_finds_the_answer(read, content, answer):
    *settings, row = read(content, reward_functions="maxtexts,named,unnamed,form")
    assert scores(settings, row, answer) == [[1]] * 4


def test_each_of_a_list_of_answers_is_right(read):
    *settings, row = read({"prompt": "w6", "answer": [12, "w8"]}, reward_functions="maxtexts")
    assert scores(settings, row, "12", "w8", "w9") == [[1, 1, 0]]


def test_an_answer_that_is_missing_is_never_made_up(read):
    columns = {"prompt": "w6", "target": "w40"}
    *settings, row = read(columns, reward_functions="maxtexts")
    with pytest.raises(ConfigError, match=r"no column named answer.*'target'"):
        Rewards(*settings).check([row], 2)
    *settings, row = read(columns, reward_functions="form")
    assert scores(settings, row, "w40") == [[0]]


@pytest.mark.parametrize(("chat", "expected"), [(True, [6]), (False, [1, 6])])
def test_a_template_that_writes_no_bos_gets_none(read, tokenizer, chat, expected):
    tokenizer.chat_template = "{{ messages[0].content }}"
    *settings, row = read({"prompt": "w6"}, use_chat_template=chat)
    assert PromptMaker(*settings, tokenizer, 32).encode(row.prompt) == expected
