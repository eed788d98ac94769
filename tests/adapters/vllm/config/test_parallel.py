"""vLLM's parallelism flags, on virtual devices, and its replicas."""

import concurrent.futures
import contextlib
import re
import urllib.request

import openai
import pytest

from maxtext_vllm import decode_with_vllm, initialize
from maxtext_vllm.adapters.vllm.decode import engine_arguments
from tests.helpers import models, servers
from tests.helpers.engines import engine, generate, runner_of, tokens_of
from tests.helpers.models import TOKENS, Fixture, slow_unless

CASES = {
    "tp4": ({"tensor_parallel_size": 4}, {}, (1, 1, 4)),
    "ep4": ({"tensor_parallel_size": 4, "enable_expert_parallel": True}, {}, (1, 4, 1)),
    "ep8": ({"tensor_parallel_size": 2}, {"expert_parallelism": 4}, (1, 4, 2)),
    "dp4": ({}, {"device_indexes": [7, 6, 5, 4]}, (4, 1, 1)),
    "mixed": (
        {"tensor_parallel_size": 2},
        {"data_parallelism": 2, "expert_parallelism": 2},
        (2, 2, 2),
    ),
}


@pytest.mark.parametrize(
    "case",
    [
        slow_unless((name, orbax) == ("ep4", False), (name, orbax), in_ci=orbax and name == "mixed")
        for name in CASES
        for orbax in (False, True)
    ],
)
def test_a_sharded_engine_gives_transformers_tokens(case):
    (flags, strategy, shape), fixture = CASES[case[0]], Fixture("qwen3-moe")
    keys = {"load_parameters_path": str(fixture.path), "model_name": fixture.model_name}
    additional = {
        "sharding": {"sharding_strategy": strategy},
        "maxtext_config": keys if case[1] else {},
    }
    prompts = [TOKENS[0, :30], TOKENS[1, :5], TOKENS[0, :20]]
    with engine(fixture.hf, skip_tokenizer_init=True, additional_config=additional, **flags) as llm:
        assert runner_of(llm).plan.mesh.devices.shape == shape
        for prompt, tokens in zip(
            prompts, tokens_of(generate(llm, prompts, max_tokens=6)), strict=True
        ):
            models.assert_greedy(fixture.hf, prompt, tokens)


def test_expert_parallelism_alone_travels_as_vllms_own_flags(tiny_llama):
    arguments = engine_arguments(initialize(hf_model_name=tiny_llama, ici_expert_parallelism=4), 8)
    assert (arguments["tensor_parallel_size"], arguments["enable_expert_parallel"]) == (4, True)
    assert set(arguments["additional_config"]["sharding"]["sharding_strategy"].values()) == {1}


def test_the_ici_keywords(tiny_llama):
    options = {"hf_model_name": tiny_llama, "prompt": "w7 w8", "max_target_length": 8}
    text = decode_with_vllm(**options, ici_data_parallelism=2, ici_tensor_parallelism=2)
    models.assert_greedy(tiny_llama, [1, 7, 8], [int(word[1:]) for word in text.split()])
    with pytest.raises(ValueError, match=r"tensor \[1, 2, 4\]"):
        decode_with_vllm(**options, ici_tensor_parallelism=3)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["mp", pytest.param("ray", marks=pytest.mark.exhaustive)])
def test_two_replicas_both_take_load(backend, tmp_path):
    folder = models.copy_of("mixtral", tmp_path / "m")
    models.write_tokenizer(folder)
    flags = f"--data-parallel-size 2 --data-parallel-backend {backend} --api-server-count 1"
    flags += " --max-model-len 64 --max-num-batched-tokens 16 --max-num-seqs 4 --enforce-eager"
    with (
        servers.local_ray(tmp_path) if backend == "ray" else contextlib.nullcontext({}) as more,
        servers.serving(folder, tmp_path, *flags.split(), environment=more) as server,
        concurrent.futures.ThreadPoolExecutor(16) as pool,
    ):
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        options = {"model": "m", "temperature": 0, "max_tokens": 8}

        def complete(n):
            body = {"return_token_ids": True}
            answer = client.completions.create(prompt=[1, n], extra_body=body, **options)
            return answer.choices[0].token_ids

        for n, tokens in zip(range(5, 37), pool.map(complete, range(5, 37)), strict=True):
            models.assert_greedy(folder, [1, n], tokens)
        metrics = urllib.request.urlopen(f"{server.url}/metrics").read().decode()
    counts = re.findall(r'vllm:generation_tokens_total\{engine="\d".*\} (\S+)', metrics)
    assert len(counts) == 2 and min(map(float, counts)) > 0
    assert "outside" not in server.watched
