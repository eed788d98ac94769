"""`vllm serve` on a real model, through the official client."""

import json
import re
import subprocess
import sys

import openai
import pytest

from tests.helpers import models, servers
from tests.helpers.bad_requests import BAD

PROMPT = "The capital of France is"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def server(smollm, tmp_path_factory):
    with servers.serving(smollm, tmp_path_factory.mktemp("server"), *servers.FEW_SHAPES) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def complete(client, **options):
    return client.completions.create(
        **{"model": "m", "prompt": PROMPT, "temperature": 0, "max_tokens": 8, **options}
    )


def test_completions_chat_and_streams(client):
    text = complete(client).choices[0].text
    assert text.startswith(" Paris")
    assert "".join(chunk.choices[0].text for chunk in complete(client, stream=True)) == text
    options = {"model": "m", "messages": QUESTION, "temperature": 0, "max_tokens": 16}
    answer = client.chat.completions.create(**options).choices[0]
    assert "Paris" in answer.message.content and answer.finish_reason == "stop"
    chunks = client.chat.completions.create(**options, stream=True)
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer.message.content
    )


def test_echo_scores_the_prompt(client, smollm):
    ids = [504, 3575, 282, 4649, 314]
    given = (
        complete(client, prompt=ids, echo=True, logprobs=1, max_tokens=0)
        .choices[0]
        .logprobs.token_logprobs
    )
    expected = models.log_softmax(models.reference_logits(smollm, [ids])[0])[range(4), ids[1:]]
    models.assert_close(given[1:], expected, 1e-3)


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.parametrize("logprobs", [0, 1])
def test_echo_of_a_prompt_of_one_token(client, max_tokens, logprobs):
    options = {"echo": True, "logprobs": logprobs, "max_tokens": max_tokens, "timeout": 60}
    choice = complete(client, prompt="Hello", **options).choices[0]
    assert choice.text.startswith("Hello")
    assert choice.logprobs.token_logprobs[0] is None
    assert len(choice.logprobs.token_logprobs) == 1 + max_tokens


def test_structured_output(client):
    def constrained(**constraint):
        body = {"structured_outputs": constraint}
        return [
            c.text
            for c in complete(
                client, temperature=1, seed=0, n=2, max_tokens=40, extra_body=body
            ).choices
        ]

    assert set(constrained(choice=["Lyon", "Rome"])) <= {"Lyon", "Rome"}
    assert all(
        re.fullmatch(r"\d{3}-[a-c]{2}", text) for text in constrained(regex=r"\d{3}-[a-c]{2}")
    )
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    assert all(isinstance(json.loads(text)["ok"], bool) for text in constrained(json=schema))


@pytest.mark.parametrize("name", BAD)
def test_a_bad_request_gets_a_4xx_and_the_server_goes_on(server, name):
    body, word = BAD[name]
    status, text = server.post(body)
    assert status // 100 == 4 and word in text, text[:999]
    assert server.complete(prompt=PROMPT, max_tokens=1)["text"] == " Paris"


def test_a_body_has_a_limit(server):
    assert server.post(b" " * (32 << 20) + b"{}")[0] == 413


def test_scaling_is_refused(server):
    status, text = server.post(b'{"new_data_parallel_size": 2}', "scale_elastic_ep")
    assert status == 400 and "--data-parallel-size" in text


def test_beam_search_is_at_least_as_likely_as_greedy(client, smollm):
    def logp(**options):
        body = {"return_token_ids": True, **options}
        choice = complete(client, prompt=ids, max_tokens=2, n=1 + len(options), extra_body=body)
        tokens = choice.choices[0].token_ids[-2:]
        return models.log_softmax(models.reference_rows(smollm, ids, tokens))[[0, 1], tokens].sum()

    ids = [504, 3575, 282]
    assert logp(use_beam_search=True) >= logp()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_vllm_bench_serve(server, smollm, tmp_path):
    flags = "--model m --dataset-name random --random-input-len 16 --random-output-len 8"
    flags += " --num-prompts 8"
    command = [
        servers.VLLM,
        "bench",
        "serve",
        "--base-url",
        server.url,
        "--tokenizer",
        smollm,
        *flags.split(),
    ]
    result = subprocess.run(
        command,
        env=servers.watched_environment(tmp_path),
        capture_output=True,
        text=True,
        check=True,
    )
    assert re.search(r"Successful requests:\s+8", result.stdout)


def test_no_process_looks_outside_the_machine_or_imports_tpu_inference(server, client):
    complete(client)
    assert len(set(re.findall(r"(\d+) import \S+", server.watched))) >= 2, (
        "both processes are watched"
    )
    assert "outside" not in server.watched
    assert "tpu_inference" not in server.watched


def test_only_the_front_end_holds_the_port(server):
    port = int(server.url.rpartition(":")[2])
    holders = [
        p for p in server.processes if any(c.laddr.port == port for c in p.net_connections())
    ]
    assert holders == server.processes[:1] != server.processes


def test_the_watch_would_notice(tmp_path):
    """The event is raised by hand, so nothing is looked up."""
    script = "import sys; sys.audit('socket.getaddrinfo', 'elsewhere.invalid', 80, 0, 0, 0)"
    result = subprocess.run(
        [sys.executable, "-c", script],
        env=servers.watched_environment(tmp_path),
        capture_output=True,
    )
    assert result.returncode and "outside elsewhere.invalid" in (tmp_path / "watch.log").read_text()
