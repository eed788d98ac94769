"""A real `vllm serve` under load, and under signals. The model is tiny, with a real tokenizer."""

import collections
import http.client
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.helpers import servers
from tests.helpers.bad_requests import BAD
from tests.helpers.schemas import random_schema

pytestmark = pytest.mark.slow

REQUESTS, CLIENTS, POISON = 2000, 64, 16
FLAGS = ["--max-model-len", "256", "--num-gpu-blocks-override", "48", "--max-num-seqs", "64"]
OPTIONS = [
    {},
    {"logprobs": 5, "echo": True},
    {"logprobs": 1, "echo": True, "prompt": "Hello", "max_tokens": 1},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"logit_bias": {"2": 3}, "min_tokens": 4, "ignore_eos": False},
    {"structured_outputs": {"regex": r"[a-z ]{30}\d"}, "ignore_eos": False},
]


@pytest.fixture(scope="module")
def model(smollm, tmp_path_factory):
    return servers.tiny_model(tmp_path_factory.mktemp("model"), smollm, POISON)


def greedy_requests(rng):
    """Half of them share a beginning."""
    shared = rng.integers(100, 40_000, 40).tolist()
    return [
        {
            "prompt": shared * (n % 2) + rng.integers(100, 40_000, rng.integers(1, 100)).tolist(),
            "max_tokens": int(rng.integers(4, 60)),
            "ignore_eos": True,
            **OPTIONS[n % len(OPTIONS)],
        }
        for n in range(200)
    ]


def hang_up(server, prompt):
    body = {"prompt": prompt, "max_tokens": 110, "ignore_eos": True, "stream": True, "n": 2}
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=600)
    connection.request(
        "POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"}
    )
    with connection.getresponse() as response:
        assert response.readline().startswith(b"data: ")
    connection.close()


def settle(server):
    deadline = time.monotonic() + 60
    names = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
    while any(left := [server.metric(name) for name in names]):
        assert time.monotonic() < deadline, f"requests or blocks are left: {left}"
        time.sleep(0.5)
    return sum(process.memory_info().rss for process in server.processes) / 2**20


@pytest.mark.exhaustive
def test_two_thousand_mixed_requests(model, tmp_path):
    rng = np.random.default_rng(0)
    valid, bad = greedy_requests(rng), list(BAD.values())
    mix = {"greedy": 0.55, "sampled": 0.15, "bad": 0.15, "hang up": 0.1, "schema": 0.05}
    mix["not finite"] = 0.02  # Beside those: the model is at fault, and so the status is 500.
    kinds = rng.permutation([k for k, share in mix.items() for _ in range(round(share * REQUESTS))])

    valid_answers = []

    def send(index):
        kind, request = kinds[index], valid[index % len(valid)]
        if kind == "greedy":
            assert server.complete(**request)["text"] == alone[index % len(valid)]
        elif kind == "sampled":
            assert server.complete(prompt=request["prompt"], temperature=1, top_p=0.9, n=3)
        elif kind == "bad":
            body, _ = bad[(kinds[:index] == "bad").sum() % len(bad)]
            assert server.post(body)[0] // 100 == 4
        elif kind == "schema":
            valid_answers.append(
                servers.answer_to_schema(server, random_schema(int(index)), seed=int(index))
            )
        elif kind == "hang up":
            hang_up(server, request["prompt"])
        else:
            body = json.dumps({"prompt": [*valid[0]["prompt"], POISON]}).encode()
            assert server.post(body)[0] == 500

    logged = {"JAX_LOG_COMPILES": "1"}
    with servers.serving(model, tmp_path, *FLAGS, environment=logged) as server:
        compiled, memory = server.log.count("Finished XLA compilation"), []
        for body, _ in bad:  # One of them starts xgrammar's process.
            server.post(body)
        alone = [server.complete(**request)["text"] for request in valid]
        with ThreadPoolExecutor(CLIENTS) as clients:
            for quarter in np.split(np.arange(len(kinds)), 4):
                list(clients.map(send, quarter))
                memory.append(round(settle(server)))
        preemptions = server.metric("num_preemptions_total")
        print(f"\n{collections.Counter(map(str, kinds))}; {preemptions=}; MiB {memory}")
        assert preemptions > 100
        assert valid_answers.count(True) > len(valid_answers) / 3
        assert memory[-1] < 1.03 * memory[0]
        assert server.log.count("Finished XLA compilation") == compiled > 0


@pytest.mark.parametrize(
    ("name", "moment"),
    [
        ("SIGTERM", "streaming"),
        ("Ctrl-C", "starting"),
        pytest.param("SIGTERM", "starting", marks=pytest.mark.exhaustive),
        pytest.param("Ctrl-C", "streaming", marks=pytest.mark.exhaustive),
    ],
)
def test_a_signal_leaves_no_process_behind(model, tmp_path, name, moment):
    with servers.serving(model, tmp_path, *FLAGS, ready=moment == "streaming") as server:
        while "Computing in" not in server.log:
            assert server.process.poll() is None, server.log
            time.sleep(0.05)
        processes = server.processes
        assert len(processes) > 1
        with ThreadPoolExecutor(8) as clients:
            if moment == "streaming":
                for _ in range(8):
                    clients.submit(server.complete, prompt="a", max_tokens=250, n=64, temperature=1)
                while not server.metric("num_requests_running"):
                    time.sleep(0.05)
            if name == "SIGTERM":
                server.process.terminate()
            else:
                os.killpg(server.process.pid, signal.SIGINT)
            assert not servers.kill_survivors(processes, patience=30)


@pytest.mark.parametrize(
    "start_method", ["fork", pytest.param("spawn", marks=pytest.mark.exhaustive)]
)
def test_kill_9_leaves_no_replica_coordinator_or_compiler_behind(model, tmp_path, start_method):
    flags = "--data-parallel-size 2 --api-server-count 1 --enforce-eager --max-model-len 64"
    variables = {"VLLM_WORKER_MULTIPROC_METHOD": start_method}
    with servers.serving(model, tmp_path, *flags.split(), environment=variables) as server:
        server.complete(prompt="a", structured_outputs={"grammar": 'root ::= "b"'})
        children = server.processes[1:]
        assert len(children) >= 4
        server.process.kill()
        assert not servers.kill_survivors(children)
