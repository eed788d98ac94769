"""Adapters, sleep, weight updates and scores, across a real server's process boundary."""

import concurrent.futures
import json
import time

import pytest
import torch
from flax import nnx

from maxtext_vllm import ConfigError, update_server
from tests.helpers import loras, models, rl, servers
from tests.helpers.models import TOKENS, Fixture, assert_close

pytestmark = pytest.mark.slow

PROMPT = TOKENS[0, :40].tolist()
KEY = "a key"
VARIABLES = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_API_KEY": KEY,
}
SMALL = "--enforce-eager", "--max-model-len=128", "--max-num-seqs=4", "--max-num-batched-tokens=16"


@pytest.fixture(scope="module")
def made(tiny_llama, tmp_path_factory):
    return [loras.peft_adapter(tiny_llama, tmp_path_factory.mktemp("lora"), s) for s in range(2)]


@pytest.fixture(scope="module")
def server(tiny_llama, made, tmp_path_factory):
    flags = *SMALL, "--enable-lora", "--max-loras=2", f"--lora-modules=first={made[0].adapter}"
    flags += ("--enable-scale-out",)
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
    with pytest.raises(ConfigError, match="api_key"):
        update_server(server.url, actor)
    update_server(server.url, actor, version=form, api_key=KEY)
    models.assert_greedy(made[1].merged, PROMPT, tokens(server))
    assert json.loads(server.post(None, "weight_info")[1]) == {"weight_version": form}
    update_server(server.url, rl.actor_of(tiny_llama), api_key=KEY)
    assert tokens(server) == before


def test_a_named_adapter_adds_to_the_actors_lora(server, made, tiny_llama):
    """The head's LoRA has no slot, and this server merges it in float32."""
    second = {"lora_name": "second", "lora_path": str(made[1].adapter)}
    assert post(server, "v1/load_lora_adapter", **second)[0] == 200
    folders = {"m": tiny_llama, "first": made[0].merged, "second": made[1].merged}
    plain = {name: rl.actor_of(folder) for name, folder in folders.items()}
    adapted = {
        n: rl.with_lora(rl.actor_of(f), ".*(query|wo|logits_dense)") for n, f in folders.items()
    }
    for seed, actors in enumerate([adapted, adapted, plain]):
        for actor in actors.values():
            rl.perturb(actor, nnx.LoRAParam, seed)
        update_server(server.url, actors["m"], api_key=KEY)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            gaps = [pool.submit(rl.served_gap, server, a, PROMPT, n) for n, a in actors.items()]
        assert max(gap.result() for gap in gaps) < 1e-4
    assert post(server, "v1/unload_lora_adapter", lora_name="second")[0] == 200


def test_each_token_has_the_version_of_the_weights_that_made_it(server, made, tiny_llama):
    folders = {"tuned": made[0].merged, "base": tiny_llama}
    options = {"temperature": 0, "max_tokens": 100, "ignore_eos": True}
    request = {"token_ids": PROMPT[:9], "sampling_params": options}
    assert post(server, "update_weight_version", new_version="base")[0] == 200
    crossings = 0
    for version in [*folders] * 4:
        assert post(server, "start_weight_update")[0] == 200
        assert post(server, "update_weights", update_info={"path": str(folders[version])})[0] == 200
        with concurrent.futures.ThreadPoolExecutor() as pool:
            running = pool.submit(server.ask, "inference/v1/generate", **request)
            while not (running.done() or server.metric("num_requests_running")):
                pass
            assert post(server, "finish_weight_update", weight_version=version)[0] == 200
        (choice,) = running.result()[1]["choices"]
        crossings += len(choice["weight_versions"]) - 1
        for span in choice["weight_versions"]:
            before = PROMPT[:9] + choice["token_ids"][: span["start"]]
            own = choice["token_ids"][span["start"] : span["end"]]
            models.assert_greedy(folders[span["version"]], before, own)
    assert crossings


def test_a_beam_ends_at_the_models_other_end_token(server, tiny_llama):
    prompts = [[1, a, b] for a in range(4, 40) for b in range(4, 256)]
    likeliest = models.reference_logits(tiny_llama, prompts)[:, -1].argmax(-1).tolist()
    prompt = prompts[likeliest.index(3)]
    options = {"use_beam_search": True, "length_penalty": 0, "max_tokens": 4}
    choice = server.complete(prompt=prompt, **options)
    assert (choice["text"], choice["finish_reason"]) == ("", "stop")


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
        # A request that ends with no score must not take the server with it, or pass for a score.
        for abort in "abort_requests", "pause?mode=abort":
            assert post(server, "pause?mode=keep")[0] == 200
            with concurrent.futures.ThreadPoolExecutor() as pool:
                aborted = pool.submit(server.ask, "classify", input="w7")
                while not aborted.done():
                    assert post(server, abort)[0] == 200
                    time.sleep(0.1)
            assert "aborted" in aborted.result()[1]["error"]["message"]
        assert post(server, "resume")[0] == 200
        assert server.ask("classify", input="w7 w9")[0] == 200
