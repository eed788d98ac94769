"""Settings and files as people write them: the clean form's result, or an error with the cause."""

import json
import logging
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from vllm import AsyncEngineArgs
from vllm.config.logging import LoggingConfig
from vllm.logger import configure_logging
from vllm.utils.argparse_utils import FlexibleArgumentParser

from maxtext_vllm import MaxEngine, decode_with_vllm, initialize, load_model
from maxtext_vllm.adapters.cli.main import main
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families import read_config
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.tokenizer import load_tokenizer
from tests.helpers import models
from tests.helpers.engines import engine, generate, runner_of, tokens_of
from tests.helpers.models import TOKENS, Fixture

LLAMA = Fixture("llama3.1")
CLEAN = models.config_of("llama3.1")
SECRET = "hf_neverShown"


def as_transformers_4(values):
    rope = dict(values["rope_parameters"])
    rest = {k: v for k, v in values.items() if k not in ("rope_parameters", "dtype")}
    return rest | {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}


NULLS = dict.fromkeys(("rope_scaling", "sliding_window", "quantization_config", "mlp_bias"))
FORMS = {
    "transformers 4": json.dumps(as_transformers_4(CLEAN) | {"torch_dtype": "float32"}).encode(),
    "BOM": json.dumps(CLEAN).encode("utf-8-sig"),
    "UTF-16": json.dumps(CLEAN).encode("utf-16"),
    "CRLF": json.dumps(CLEAN, indent=1).replace("\n", "\r\n").encode(),
    "nulls": json.dumps(CLEAN | NULLS).encode(),
    "whole floats": json.dumps(CLEAN | {"vocab_size": 256.0}).encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_config_json_in_any_form(form, tmp_path):
    (tmp_path / "config.json").write_bytes(FORMS[form])
    assert read_config(ModelFiles(tmp_path).config()) == read_config(CLEAN)


def test_a_text_config_is_read_only_from_a_wrapper_that_is_known():
    gemma = models.config_of("gemma3")
    assert read_config({"model_type": "gemma3", "text_config": gemma}) == read_config(gemma)
    with pytest.raises(ConfigError, match="model_type is 'llava'"):
        read_config({"model_type": "llava", "text_config": CLEAN})


@pytest.fixture
def home(tiny_llama, tmp_path, monkeypatch):
    shutil.copytree(tiny_llama, tmp_path / "my model")
    shutil.copytree(LLAMA.path, tmp_path / "my run")
    monkeypatch.setenv(
        "XDG_CACHE_HOME", os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    )
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


def test_paths_with_a_tilde_a_space_and_a_trailing_slash(home, tiny_llama, capsys):
    (home / "my run.yml").write_text("load_parameters_path: ~/my run/\nmodel_name: llama3.1-8b")
    (home / "child.yml").write_text("base_config: ~/my run.yml")
    keys = "hf_model_name=~/my model/", "prompt=w7 w8", "max_target_length=8"
    assert main(["decode", "~/child.yml", *keys]) == 0
    tokens = [int(word[1:]) for word in capsys.readouterr().out.splitlines()[-1].split()]
    models.assert_greedy(tiny_llama, [1, 7, 8], tokens)
    assert main(["convert", "~/my model/", "~/my copy/"]) == main(["inspect", "~/my copy/"]) == 0


def test_vllm_is_given_a_path_that_it_can_read(home):
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    assert parser.parse_args(["--model=~/my model/"]).model == f"{home}/my model/"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "name", ["generation_config.json", "tokenizer.json", "tokenizer_config.json"]
)
def test_a_file_that_transformers_cannot_decode_is_never_passed_over(name, encoding, home):
    path = home / "my model" / name
    path.write_bytes((path.read_text() if path.exists() else "{}").encode(encoding))
    with pytest.raises(Exception, match=r"(?i)utf-8|line 1 column 1"), engine(path.parent):
        pass
    if name.startswith("tokenizer"):
        with pytest.raises(ValueError, match=r"(?s)tokenizer of .*my model.*plain UTF-8"):
            ours = MaxEngine(initialize(hf_model_name="~/my model"))
            ours.build_tokenizer(ours.get_tokenizer())


@given(st.text() | st.sampled_from(["a=b, 'c' \"d\"", "[1, 2", "true", "007", "你好", "a.yml"]))
def test_any_prompt_is_kept_as_typed(prompt):
    assert initialize(["", f"prompt={prompt}"]).prompt == prompt


@pytest.mark.parametrize("truth", ["true", "True", "TRUE", "1"])
def test_truth_and_exponents_in_a_file_and_in_arguments(truth, tmp_path):
    values = {"use_chat_template": truth, "normalization_layer_epsilon": "1e-6"}
    (tmp_path / "a.yml").write_text("\n".join(f"{k}: {v}" for k, v in values.items()))
    clean = initialize(use_chat_template=True, normalization_layer_epsilon=1e-6)
    assert initialize(["", tmp_path / "a.yml"]) == clean
    assert initialize(["", *(f"{k}={v}" for k, v in values.items())]) == clean


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
@pytest.mark.parametrize(
    "field",
    "vocab_size hidden_size intermediate_size head_dim num_hidden_layers num_local_experts".split(),
)
def test_an_absurd_size_is_refused_before_memory_is_taken(field, load_format, tmp_path):
    folder = models.copy_of("mixtral", tmp_path / "m", **{field: 2**31 - 2})
    with pytest.raises(ValueError, match=r"config\.json"):
        load_model(folder, maxtext_config={"load_format": load_format})


def test_an_absurd_context_is_cut_to_the_pool(tmp_path):
    folder = models.copy_of("llama3.1", tmp_path / "m", max_position_embeddings=2**31 - 1)
    pool = {"kv_cache_memory_bytes": 1 << 20, "max_model_len": None}
    with engine(folder, skip_tokenizer_init=True, **pool) as llm:
        models.assert_greedy(LLAMA.hf, TOKENS[0], tokens_of(generate(llm, TOKENS[:1]))[0])
        assert runner_of(llm).limits.max_length < 2000


def test_no_error_shows_a_token(tmp_path, capsys):
    (tmp_path / "a.yml").write_text(f"hf_access_token: {SECRET}: x")
    assert main(["decode", str(tmp_path / "a.yml")]) == 2
    with pytest.raises(SystemExit):
        main(["decode", f"--hf_access_token={SECRET}"])
    shown = capsys.readouterr().err
    assert "a.yml" in shown and SECRET not in shown


def test_vllms_log_shows_no_token(tiny_llama, caplog, monkeypatch):
    configure_logging(LoggingConfig())  # Or else the engine would, and drop the handler below.
    log = logging.getLogger("vllm")
    monkeypatch.setattr(log, "handlers", [*log.handlers, caplog.handler])
    given = {"maxtext_config": {"hf_access_token": SECRET}}
    with (
        pytest.raises(ValueError, match="--hf-token") as error,
        engine(tiny_llama, hf_token=SECRET, additional_config=given),
    ):
        pass
    assert "hf_access_token" in caplog.text
    assert SECRET not in f"{caplog.text} {error.value}"


def test_a_models_own_code_is_not_run(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "m")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.A", "AutoModelForCausalLM": "own.B"}
    for name, more in ("config", classes), ("tokenizer_config", {"AutoTokenizer": ["own.C"] * 2}):
        values = json.loads((path := folder / f"{name}.json").read_text())
        path.write_text(json.dumps(values | {"auto_map": more}))
    assert load_tokenizer(initialize(hf_model_name=folder)).encode("w7") == [1, 7]
    assert decode_with_vllm(hf_model_name=folder, prompt="w7", max_target_length=4)
    assert main(["verify", str(folder), "--length", "16"]) == 0
    assert not (tmp_path / "ran").exists()
