"""Adapters, sleep, weight updates and scores, across a real server's process boundary."""

import concurrent.futures
import json
import time
import urllib.request

import pytest
import torch

from maxtext_vllm import update_server
from tests import loras, models, rl, servers
from tests.models import TOKENS, Fixture, assert_close

pytestmark = pytest.mark.slow

PROMPT = TOKENS[0, :40].tolist()
VARIABLES = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
SMALL = "--enforce-eager", "--max-model-len=128", "--max-num-seqs=4", "--max-num-batched-tokens=16"


@pytest.fixture(scope="module")
def made(tiny_llama, tmp_path_factory):
    return [loras.peft_adapter(tiny_llama, tmp_path_factory.mktemp("lora"), s) for s in range(2)]


@pytest.fixture(scope="module")
def server(tiny_llama, made, tmp_path_factory):
    flags = *SMALL, "--enable-lora", "--max-loras=2", f"--lora-modules=first={made[0].adapter}"
    folder = tmp_path_factory.mktemp("server")
    with servers.serving(tiny_llama, folder, *flags, environment=VARIABLES) as server:
        yield server


def post(server, route, **fields):
    return server.post(json.dumps(fields).encode(), route)


def tokens(server, model="m", count=8):
    fields = {"max_tokens": count, "ignore_eos": True, "return_token_ids": True}
    return server.complete(model=model, prompt=PROMPT, **fields)["token_ids"]


def test_adapters_come_and_go(server, made, tiny_llama):
    second = {"lora_name": "second", "lora_path": str(made[1].adapter)}
    assert post(server, "v1/load_lora_adapter", **second)[0] == 200
    expected = {"m": tiny_llama, "first": made[0].merged, "second": made[1].merged}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda name: tokens(server, name), expected))
    for folder, answer in zip(expected.values(), answers, strict=True):
        models.assert_greedy(folder, PROMPT, answer)
    assert post(server, "v1/unload_lora_adapter", lora_name="second")[0] == 200
    assert server.ask("v1/completions", model="second", prompt=PROMPT)[0] == 404
    status, text = post(server, "v1/load_lora_adapter", lora_name="bad", lora_path=str(tiny_llama))
    assert status == 400 and "has no adapter_config.json" in text


@pytest.mark.parametrize("form", ["huggingface", "maxtext"])
def test_a_trainer_in_another_process_updates_a_sleeping_server(server, made, tiny_llama, form):
    fixture = Fixture("llama3.1")
    base = {"load_parameters_path": fixture.path, "model_name": fixture.model_name}
    keys = {"hf_lora_adapter_path": made[1].adapter} | (base if form == "maxtext" else {})
    actor = rl.actor_of(tiny_llama, maxtext_config=keys)
    before = tokens(server)
    assert post(server, "sleep?level=2")[0] == post(server, "wake_up")[0] == 200
    status, answer = server.ask("v1/completions", prompt=PROMPT)
    assert status == 500 and "no weights" in answer["error"]["message"]
    update_server(server.url, actor, version=form)
    models.assert_greedy(made[1].merged, PROMPT, tokens(server))
    with urllib.request.urlopen(f"{server.url}/weight_info") as response:
        assert json.load(response) == {"weight_version": form}
    update_server(server.url, rl.actor_of(tiny_llama))
    assert tokens(server) == before


def test_a_faulty_update_is_a_400(server, tiny_llama):
    assert post(server, "start_weight_update")[0] == 200
    status, text = post(server, "update_weights", update_info={"path": str(Fixture("qwen3").hf)})
    assert status == 400 and "does not fit" in text
    assert post(server, "finish_weight_update")[0] == 400
    models.assert_greedy(tiny_llama, PROMPT, tokens(server))


def test_a_reward_server(tmp_path):
    folder = tmp_path / "model"
    model = models.with_score_head("llama3.1", folder, "Sequence", num_labels=1)
    models.write_tokenizer(folder)
    expected = model(torch.tensor([[1, 7, 9]])).logits[0]
    with servers.serving(folder, tmp_path, *SMALL, environment=VARIABLES) as server:
        status, answer = server.ask("classify", input="w7 w9", use_activation=False)
        assert status == 200, answer
        assert_close(answer["data"][0]["probs"], expected)
        assert server.ask("classify", input="w7", temperature=0.5)[0] == 400
        assert server.ask("classify", input=[999])[0] == 400
        # A request that ends with no score must not take the server with it.
        assert post(server, "pause?mode=keep")[0] == 200
        with concurrent.futures.ThreadPoolExecutor() as pool:
            aborted = pool.submit(server.ask, "classify", input="w7")
            while not aborted.done():
                assert post(server, "pause?mode=abort")[0] == 200
                time.sleep(0.1)
        assert "aborted" in aborted.result()[1]["error"]["message"]
        assert post(server, "resume")[0] == 200
        assert server.ask("classify", input="w7 w9")[0] == 200
