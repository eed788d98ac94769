"""`vllm serve FOLDER` and `LLM(FOLDER)` on MaxText's checkpoints, and how a start fails."""

import json
import shutil

import pytest

from maxtext_vllm.adapters.cli.main import main
from tests.helpers import models, servers
from tests.helpers.engines import engine, generate, tokens_of
from tests.helpers.models import TOKENS, Fixture

TRAINED = Fixture("llama3.1-train")
RUN = TRAINED.path.parents[2]


@pytest.fixture(scope="module")
def converted(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted") / "out"
    assert main(["convert", str(tiny_llama), str(folder)]) == 0
    return folder


def assert_serves(reference, folder, **arguments):
    with engine(folder, **arguments) as llm:
        assert llm.get_tokenizer().encode("w7") == [1, 7]
        models.assert_greedy(reference, TOKENS[0], tokens_of(generate(llm, TOKENS[:1]))[0])


@pytest.mark.slow
@pytest.mark.exhaustive
def test_converts_output_is_served_with_no_flag(converted, tiny_llama, tmp_path):
    with servers.serving(converted, tmp_path) as server:
        text = server.complete(prompt="w7 w8", max_tokens=8, ignore_eos=True)["text"]
    assert len(text.split()) == 8
    models.assert_greedy(tiny_llama, [1, 7, 8], [int(word[1:]) for word in text.split()])


@pytest.mark.parametrize("within", ["0", "0/items"])
def test_a_folder_within_converts_output(within, converted, tiny_llama):
    assert_serves(tiny_llama, converted / within)


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["hf_config_path", "tokenizer"])
def test_a_run_folder_needs_one_flag(flag, tiny_llama):
    assert_serves(TRAINED.hf, RUN, **{flag: str(tiny_llama)})


def test_a_run_folder_with_a_config_and_no_tokenizer(tiny_llama, tmp_path):
    run = shutil.copytree(RUN / "checkpoints", tmp_path / "run/checkpoints").parent
    shutil.copy(TRAINED.hf / "config.json", run)
    with pytest.raises(ValueError, match="Add --tokenizer"):
        assert_serves(TRAINED.hf, run)
    assert_serves(TRAINED.hf, run, tokenizer=str(tiny_llama))


@pytest.mark.slow
def test_the_inference_tutorials_server(tiny_llama, tmp_path):
    keys = {"model_name": "llama3.1-8b", "log_config": False, "load_parameters_path": str(RUN)}
    flags = """--seed 42 --max-model-len=128 --gpu-memory-utilization 0.02 --disable-log-requests
        --no-enable-prefix-caching --max-num-batched-tokens 128 --max_num_seqs 4""".split()
    flags += ["--hf-overrides", '{"architectures": ["MaxTextForCausalLM"]}']
    flags += ["--additional-config", json.dumps({"maxtext_config": keys})]
    with servers.serving(tiny_llama, tmp_path, *flags) as server:
        text = server.complete(prompt="w7", max_tokens=8, ignore_eos=True)["text"]
    models.assert_greedy(TRAINED.hf, [1, 7], [int(word[1:]) for word in text.split()])


def no_config(model):
    return RUN, "Add --hf-config-path MODEL"


def bad_field(model):
    (model / "config.json").write_text(json.dumps(models.config_of("llama3.1") | {"head_dim": 3}))
    return model, "RoPE needs an even head size"


def no_weights(model):
    (model / "model.safetensors").unlink()
    return model, "has no weights"


@pytest.mark.parametrize(
    ("fault", "start_method"),
    [
        (no_config, "fork"),
        (no_weights, "fork"),
        pytest.param(bad_field, "fork", marks=pytest.mark.exhaustive),
        pytest.param(no_weights, "spawn", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.slow
def test_the_cause_is_the_last_line(fault, start_method, tiny_llama, tmp_path):
    model, cause = fault(shutil.copytree(tiny_llama, tmp_path / "model"))
    variables = {"VLLM_WORKER_MULTIPROC_METHOD": start_method}
    with servers.serving(model, tmp_path, ready=False, environment=variables) as server:
        assert server.process.wait(300) == 1
    assert cause in server.log.splitlines()[-1], server.log[-3000:]
