"""A task for `train-rl` whose model has no weights, and what the command reads of it."""

import shutil
import sys

import pytest

from maxtext_vllm.adapters.tunix.train.data.lengths import prompt_limit
from maxtext_vllm.adapters.tunix.train.data.prompts import PromptMaker
from maxtext_vllm.adapters.tunix.train.rl.inputs import load_data
from maxtext_vllm.adapters.tunix.train.settings.rl import read_settings
from maxtext_vllm.weights.tokenizer import load_tokenizer
from tests.helpers.train_rl import arguments, train, write_task


@pytest.fixture(scope="module")
def weightless(tiny_llama, tmp_path_factory):
    """So that a fault that is found only after the model has loaded gets another message."""
    folder = tmp_path_factory.mktemp("weightless") / "model"
    return shutil.copytree(tiny_llama, folder, ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.fixture
def task(tmp_path, weightless, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("sys.path", list(sys.path))
    return write_task(tmp_path, weightless)


@pytest.fixture
def refusal(task, capsys):
    def refusal(**changes):
        assert train(task, **changes) == 2
        return capsys.readouterr().err

    return refusal


def read(task, *first, **changes):
    return read_settings(["", *first, *arguments(task, **changes)])


def data_of(task, *first, **changes):
    settings, config = read(task, *first, **changes)
    tokenizer = load_tokenizer(config)
    return load_data(
        settings, config, PromptMaker(settings, config, tokenizer, prompt_limit(config, 99))
    )
