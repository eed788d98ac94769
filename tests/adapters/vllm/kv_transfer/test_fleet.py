"""Real servers: prefill and decode behind vllm-router, a prefill server's death, and draining."""

import contextlib
import http.client
import http.server
import json
import queue
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.helpers import models, servers
from tests.helpers.models import Fixture, assert_close, slow_unless
from tests.helpers.transfers import PROMPTS, events, free_port, hybrid_model, router, with_role

pytestmark = pytest.mark.slow
FLAGS = *servers.FEW_SHAPES, "--enforce-eager", "--dtype", "float32"
ASKED = {"max_tokens": 6, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}


def with_tokenizer(name, tiny_llama, folder):
    if name == "hybrid":
        hybrid_model(folder)
    else:
        shutil.copytree(Fixture(name).hf, folder)
    for file in [*tiny_llama.glob("tokenizer*"), *tiny_llama.glob("*.jinja")]:
        shutil.copy(file, folder)
    return folder


def computed_prompt_tokens(server):
    return server.metric("prompt_tokens_by_source_total", source="local_compute")


@pytest.mark.parametrize(
    "name",
    [slow_unless(False, x, x == "hybrid") for x in ("llama3.1", "gemma3", "deepseek3", "hybrid")],
)
def test_behind_the_router_they_answer_as_one_server(name, tiny_llama, tmp_path):
    model, port = with_tokenizer(name, tiny_llama, tmp_path / "model"), free_port()
    with (
        with_role(model, tmp_path, "kv_producer", port, *FLAGS, ready=False) as prefill,
        with_role(model, tmp_path, "kv_consumer", port, *FLAGS) as decode,
    ):
        servers.await_health(prefill)
        with router(tmp_path, prefill, decode) as both:
            answers = [both.complete(prompt=prompt, **ASKED) for prompt in PROMPTS]
            streamed = list(events(both, prompt=PROMPTS[0][::-1], **ASKED))
            chat = {"messages": [{"role": "user", "content": "w5 w9 " * 20}], "max_tokens": 5}
            status, routed = both.ask("v1/chat/completions", **chat, temperature=0)
            assert status == 200, routed
            assert both.ask("v1/completions", prompt="w5", no_stop_trim=True)[0] >= 400
        assert computed_prompt_tokens(decode) == len(PROMPTS) + 2
        _, alone = decode.ask("v1/chat/completions", **chat, temperature=0, cache_salt="alone")
        assert routed["choices"] == alone["choices"]
        assert "computed again" not in decode.log
        for prompt, answer in zip(PROMPTS, answers, strict=True):
            alone = decode.complete(prompt=prompt, cache_salt="alone", **ASKED)
            assert answer["token_ids"] == alone["token_ids"]
            assert_close(*(np.array(x["logprobs"]["token_logprobs"]) for x in (answer, alone)))
    tokens = [token for event in streamed for token in event["choices"][0]["token_ids"]]
    models.assert_greedy(model, PROMPTS[0][::-1], tokens)


@pytest.mark.exhaustive
def test_a_thousand_requests_with_aborts_and_a_killed_prefill_server(tiny_llama, tmp_path):
    model, port = with_tokenizer("gemma3", tiny_llama, tmp_path / "model"), free_port()
    random = np.random.default_rng(0)
    prompts = [random.integers(3, 256, random.integers(2, 110)).tolist() for _ in range(60)]
    flags = *FLAGS, "--num-gpu-blocks-override", "60"
    offered, answers = threading.Semaphore(0), []

    def ask(prefill, number):
        """Does as a router does, but goes on without the prefill server."""
        fields = {"prompt": prompts[number % 60], "cache_salt": str(number // 120 + 1), **ASKED}
        with contextlib.suppress(OSError, KeyError, http.client.HTTPException):
            own = fields | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
            _, reply = prefill.ask("v1/completions", **own)
            fields["kv_transfer_params"] = reply["kv_transfer_params"]
        offered.release()
        if number % 7 == 0:
            hang_up(decode, fields, number % 5 * 0.005)
        else:
            answers.append((number % 60, tuple(decode.complete(**fields)["token_ids"])))

    with with_role(model, tmp_path, "kv_consumer", port, *flags) as decode:
        for part in range(2):
            with (
                with_role(model, tmp_path, "kv_producer", port, *flags) as prefill,
                ThreadPoolExecutor(24) as clients,
            ):
                asked = [
                    clients.submit(ask, prefill, n) for n in range(part * 500, part * 500 + 500)
                ]
                if part == 0:
                    assert all(offered.acquire(timeout=300) for _ in range(400))
                    for process in prefill.processes[::-1]:
                        process.kill()
                for each in asked:
                    each.result(300)
                if part == 1:
                    assert_idle(prefill)
        assert_idle(decode)
        assert "the connection failed" in decode.log
        assert decode.metric("external_prefix_cache_hits_total") > 10_000
    assert len(answers) == 857
    for index, tokens in set(answers):
        models.assert_greedy(model, prompts[index], list(tokens))


def hang_up(server, fields, seconds):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    body = json.dumps({"model": "m", "stream": True, **fields})
    connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
    time.sleep(seconds)
    connection.close()


def assert_idle(server):
    names, deadline = (
        ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"),
        time.monotonic() + 30,
    )
    while any(map(server.metric, names)):
        assert time.monotonic() < deadline
        time.sleep(0.1)


class Collector(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.spans.put(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.end_headers()


@pytest.mark.exhaustive
def test_a_request_gives_a_span(tiny_llama, tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as collector:
        collector.spans = queue.Queue()
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        flags = *FLAGS, "--otlp-traces-endpoint", f"http://127.0.0.1:{collector.server_port}"
        variables = {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"}
        with servers.serving(tiny_llama, tmp_path, *flags, environment=variables) as server:
            server.complete(prompt=[5], max_tokens=2)
            while b"llm_request" not in collector.spans.get(timeout=30):
                pass
        collector.shutdown()


def test_a_server_is_profiled_and_then_drains_on_sigterm(tiny_llama, tmp_path):
    profiler = json.dumps({"profiler": "torch", "torch_profiler_dir": str(tmp_path / "traces")})
    with servers.serving(tiny_llama, tmp_path, *FLAGS, "--profiler-config", profiler) as server:
        expected = server.complete(prompt=[5], **ASKED | {"max_tokens": 120})["token_ids"]
        assert server.post(b"{}", "start_profile")[0] == 200
        server.complete(prompt=[5], max_tokens=2)
        assert server.post(b"", "stop_profile")[0] == 200
        (trace,) = (tmp_path / "traces").rglob("*.xplane.pb")
        assert b"run_layers" in trace.read_bytes()

        stream = events(server, prompt=[5], n=40, temperature=1e-4, **ASKED | {"max_tokens": 120})
        choices = next(stream)["choices"]
        assert server.metric("num_requests_waiting")
        server.process.terminate()
        choices += [choice for event in stream for choice in event["choices"]]
        assert server.process.wait(30) == 0
    for index in range(40):
        own = [token for each in choices if each["index"] == index for token in each["token_ids"]]
        assert own[:6] == expected[:6] and len(own) == 120
