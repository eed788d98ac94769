"""One engine on several hosts gives one device's answers, and ends as a whole."""

import concurrent.futures
import contextlib
import http.client
import json
import os
import re
import shutil
import signal
import time
import urllib.error
import urllib.request

import pytest
from safetensors.numpy import load_file, save_file

from tests.helpers import hosts, loras, models, servers, transfers
from tests.helpers.engines import engine, generate
from tests.helpers.models import slow_unless

pytestmark = pytest.mark.slow

PROMPT = list(range(1000, 1040))
PATTERN = r'\{"n": [0-9]{3}, "ok": (true|false)\}'
REQUESTS = [
    {"temperature": 0, "max_tokens": 12},
    {"temperature": 0.9, "top_p": 0.9, "seed": 5, "max_tokens": 12, "repetition_penalty": 1.2},
    {"temperature": 1, "seed": 6, "max_tokens": 12},
    {"temperature": 1, "seed": 7, "max_tokens": 40, "structured_outputs": {"regex": PATTERN}},
]


@pytest.fixture(scope="module")
def dense(tmp_path_factory, smollm):
    return hosts.model("dense", tmp_path_factory.mktemp("dense"), smollm)


def on_one_device(folder):
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    params = []
    for request in REQUESTS:
        grammar = request.get("structured_outputs")
        own = request | {"structured_outputs": grammar and StructuredOutputsParams(**grammar)}
        params.append(SamplingParams(logprobs=2, **own))
    with engine(folder) as llm:
        return [result.outputs[0] for result in generate(llm, [PROMPT] * len(params), params)]


def assert_same_answers(server, folder, expected):
    def ask(request):
        return server.complete(prompt=PROMPT, logprobs=2, return_token_ids=True, **request)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        answers = list(pool.map(ask, REQUESTS))
    for answer, output in zip(answers, expected, strict=True):
        assert answer["token_ids"] == list(output.token_ids)
        pairs = zip(output.token_ids, output.logprobs, strict=True)
        chosen = [scores[token].logprob for token, scores in pairs]
        models.assert_close(answer["logprobs"]["token_logprobs"], chosen)
    models.assert_greedy(folder, PROMPT, answers[0]["token_ids"])
    assert re.fullmatch(PATTERN, answers[-1]["text"])


def assert_all_end(processes, seconds=60):
    assert not servers.kill_survivors(processes, seconds)


def processes_of(cluster):
    return [process for host in cluster for process in host.processes]


@pytest.mark.parametrize(
    "case",
    [
        slow_unless(False, (kind, count), in_ci=(kind, count) == ("dense", 2))
        for count in (2, 4)
        for kind in ("dense", "moe", "hybrid")
    ],
)
def test_hosts_give_one_devices_answers(case, tmp_path, smollm):
    kind, count = case
    folder = hosts.model(kind, tmp_path / "m", smollm)
    expected = on_one_device(folder)
    flags = ["--tensor-parallel-size", str(2 * count), "--distributed-timeout-seconds", "200"]
    flags += ["--enable-expert-parallel"] if kind == "moe" else []
    with hosts.cluster([folder] * count, tmp_path, *flags) as cluster:
        head, *followers = cluster
        assert_same_answers(head, folder, expected)
        assert all(len(follower.processes) == 1 for follower in followers)
        head.process.terminate()
        assert [follower.process.wait(60) for follower in followers] == [0] * len(followers)
    assert not any("outside" in host.watched for host in cluster)


@pytest.mark.parametrize(
    "kind", [slow_unless(False, kind, in_ci=False) for kind in ("dense", "moe", "hybrid")]
)
def test_two_hosts_under_ray_give_one_devices_answers(kind, tmp_path, smollm):
    folder = hosts.model(kind, tmp_path / "m", smollm)
    expected = on_one_device(folder)
    flags = [*hosts.SMALL, "--tensor-parallel-size", "4", "--distributed-executor-backend", "ray"]
    if kind == "moe":
        dp_attention = json.dumps({"maxtext_config": {"enable_dp_attention": True}})
        flags += ["--enable-expert-parallel", "--additional-config", dp_attention]
    with (
        servers.local_ray(tmp_path) as ray,
        servers.serving(folder, tmp_path, *flags, environment=ray | hosts.TWO_DEVICES) as server,
    ):
        assert_same_answers(server, folder, expected)
    assert "Waiting for 2 processes" in server.log
    assert "outside" not in server.watched


@pytest.mark.exhaustive
@pytest.mark.parametrize("count", [2, 4], ids=["a host each", "two hosts each"])
def test_two_replicas(count, dense, tmp_path):
    expected = on_one_device(dense)
    flags = (
        f"--data-parallel-size 2 --tensor-parallel-size {count} --distributed-timeout-seconds 200"
    )
    flags += f" --data-parallel-rpc-port {hosts.free_port()}"
    with hosts.cluster([dense] * count, tmp_path, *flags.split()) as cluster:
        for _ in range(3):
            assert_same_answers(cluster[0], dense, expected)
        metrics = urllib.request.urlopen(f"{cluster[0].url}/metrics").read().decode()
        counts = re.findall(r'vllm:generation_tokens_total\{engine="\d".*\} (\S+)', metrics)
        assert len(counts) == 2 and min(map(float, counts)) > 0
        processes = processes_of(cluster)
        for process in cluster[-1].processes:
            process.kill()
        assert_all_end(processes)


@pytest.mark.exhaustive
def test_adapters_drafts_sleep_and_refused_calls(dense, tmp_path):
    made = loras.peft_adapter(dense, tmp_path)
    drafts = json.dumps({"method": "draft_model", "model": str(dense), "num_speculative_tokens": 2})
    flags = ["--tensor-parallel-size", "4", "--enable-sleep-mode", "--speculative-config", drafts]
    flags += ["--enable-lora", "--lora-modules", f"tuned={made.adapter}"]
    development = {"VLLM_SERVER_DEV_MODE": "1"}
    with hosts.cluster([dense] * 2, tmp_path, *flags, environment=development) as (head, _):

        def check():
            for name, folder in ("m", dense), ("tuned", made.merged):
                answer = head.complete(model=name, prompt=PROMPT, return_token_ids=True)
                models.assert_greedy(folder, PROMPT, answer["token_ids"])

        check()
        assert head.metric("spec_decode_num_accepted_tokens_total") > 0
        assert head.post(b'{"method": "no_such_method"}', "collective_rpc")[0] == 500
        status, text = head.post(b'{"method": "get_supported_tasks"}', "collective_rpc")
        assert (status, text.count("generate")) == (200, 2)
        assert [head.post(b"", route)[0] for route in ("sleep?level=1", "wake_up")] == [200, 200]
        check()


def test_weight_updates_deep_sleep_and_offload(dense, tmp_path):
    tensors = load_file(dense / "model.safetensors")
    new = shutil.copytree(dense, tmp_path / "new")
    save_file({name: 1.3 * x for name, x in tensors.items()}, new / "model.safetensors")
    flags = ["--tensor-parallel-size", "4", "--enable-sleep-mode", "--kv-offloading-size", "0.01"]
    flags += ["--num-gpu-blocks-override", "9", "--enforce-eager"]
    development = {"VLLM_SERVER_DEV_MODE": "1"}
    with hosts.cluster([dense] * 2, tmp_path, *flags, environment=development) as (head, follower):

        def check(folder):
            for prompt in *transfers.PROMPTS, transfers.PROMPTS[0]:
                answer = head.complete(prompt=prompt, max_tokens=4, return_token_ids=True)
                models.assert_greedy(folder, prompt, answer["token_ids"])

        def update(path):
            head.post(b"{}", "start_weight_update")
            body = json.dumps({"update_info": {"path": str(path)}}).encode()
            return head.post(body, "update_weights"), head.post(b"{}", "finish_weight_update")[0]

        check(dense)
        assert head.metric("external_prefix_cache_hits_total") >= 48
        assert update(new)[1] == 200
        check(new)
        # A relative path is another folder on each host.
        for problem, server, folder in ("not a folder", head, dense), ("different", follower, new):
            shutil.copytree(folder, server.folder / "own")
            (status, text), finished = update("own")
            assert (status, finished) == (400, 400) and problem in text
            check(new)
        assert [head.post(b"", route)[0] for route in ("sleep?level=2", "wake_up")] == [200, 200]
        assert head.post(b'{"method": "reload_weights"}', "collective_rpc")[0] == 200
        check(dense)


@pytest.mark.parametrize(
    "case",
    [
        slow_unless(False, (1, signal.SIGKILL)),
        slow_unless(False, (0, signal.SIGKILL), in_ci=False),
        slow_unless(False, (1, signal.SIGSTOP), in_ci=False),
        slow_unless(False, (1, signal.SIGTERM), in_ci=False),
    ],
)
def test_when_a_host_dies_no_request_hangs_and_no_process_is_left(case, dense, tmp_path):
    rank, how = case
    with (
        hosts.cluster([dense] * 2, tmp_path, "--tensor-parallel-size", "4") as cluster,
        concurrent.futures.ThreadPoolExecutor(8) as pool,
    ):
        head = cluster[0]
        processes = processes_of(cluster)
        body = json.dumps({"model": "m", "prompt": [5], "max_tokens": 120, "ignore_eos": True})

        def ask_until_it_fails():
            with contextlib.suppress(
                ConnectionError, http.client.HTTPException, urllib.error.URLError
            ):
                while head.post(body.encode())[0] == 200:
                    pass

        clients = [pool.submit(ask_until_it_fails) for _ in range(8)]
        while head.metric("generation_tokens_total") < 20:
            time.sleep(0.1)
        os.kill(cluster[rank].process.pid, how)
        assert not concurrent.futures.wait(clients, timeout=60).not_done
        with pytest.raises(OSError):
            urllib.request.urlopen(f"{head.url}/health", timeout=5)
        if how == signal.SIGSTOP:
            os.kill(cluster[rank].process.pid, signal.SIGCONT)
        assert_all_end(processes)


def last_errors(cluster):
    assert all(host.process.wait(200) != 0 for host in cluster)
    return [re.findall(r"Error: (.*)", host.log)[-1] for host in cluster]


@pytest.mark.exhaustive
def test_hosts_with_other_flags_are_refused(dense, tmp_path):
    other = "--max-num-seqs", "3", "--seed", "1"
    flags = "--tensor-parallel-size", "4"
    with hosts.cluster([dense] * 2, tmp_path, *flags, ready=False, last_flags=other) as cluster:
        for error in last_errors(cluster):
            assert "max_num_seqs is 4 on host 0 and 3 on host 1" in error
            assert "seed is 0 on host 0 and 1 on host 1" in error


@pytest.mark.parametrize(
    "fault",
    [
        slow_unless(False, "other weights", in_ci=False),
        slow_unless(False, "no weights", in_ci=False),
    ],
)
def test_a_host_with_another_model_is_refused(fault, dense, tmp_path):
    other = shutil.copytree(dense, tmp_path / "other")
    tensors = load_file(dense / "model.safetensors")
    tensors["model.layers.1.self_attn.v_proj.weight"] *= 1.01
    (other / "model.safetensors").unlink()
    if fault == "other weights":
        save_file(tensors, other / "model.safetensors")
    flags = "--tensor-parallel-size", "4"
    with hosts.cluster([dense, other], tmp_path, *flags, ready=False) as cluster:
        head, follower = last_errors(cluster)
    cause = "the weights' fingerprint is" if fault == "other weights" else "has no weights"
    assert cause in head and "host 1" in head and cause in follower


@pytest.mark.exhaustive
def test_a_host_that_never_comes_is_named(dense, tmp_path):
    flags = "--tensor-parallel-size", "8", "--distributed-timeout-seconds", "20"
    with hosts.cluster([dense] * 3, tmp_path, *flags, size=4, ready=False) as cluster:
        head, *followers = last_errors(cluster)
    assert "host 3" in head or "host 3" in "".join(followers)
