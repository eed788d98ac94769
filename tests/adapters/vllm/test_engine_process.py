"""An engine in a process of its own: what crosses to it, and what happens when part of it dies."""

import contextlib
import subprocess
import sys
import threading
import urllib.request

import psutil
import pytest

from tests.helpers import servers
from tests.helpers.engines import engine

FLAGS = ["--max-model-len", "64", "--max-num-seqs", "2", "--enforce-eager"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "thread",
    ["process_output_sockets", pytest.param("process_input_sockets", marks=pytest.mark.exhaustive)],
)
def test_the_death_of_a_thread_ends_the_server(thread, tiny_llama, tmp_path):
    fault = {"WATCH_KILL_THREAD": thread}
    with servers.serving(tiny_llama, tmp_path, *FLAGS, environment=fault) as server:
        assert server.complete(prompt="w7", max_tokens=1)
        (tmp_path / "kill").touch()
        request = urllib.request.Request(
            f"{server.url}/v1/completions",
            b'{"prompt": "w7", "max_tokens": 40, "ignore_eos": true}',
            {"Content-Type": "application/json"},
        )
        with contextlib.suppress(OSError):
            urllib.request.urlopen(request, timeout=30)
        assert server.process.wait(60)
        assert "The engine stops" in server.log
        assert "injected by the test" in server.log


def test_an_engine_in_the_users_process_leaves_its_threads_alone(tiny_llama):
    hook = threading.excepthook
    with engine(tiny_llama):
        assert threading.excepthook is hook


_SCORE = """
import sys
from vllm import LLM, SamplingParams

if __name__ == "__main__":
    llm = LLM(sys.argv[1], max_model_len=64, max_num_seqs=2, enforce_eager=True)
    prompts = [{"prompt_token_ids": ids} for ids in ([7], [7, 8])]
    for best in 0, 2:
        params = SamplingParams(max_tokens=1, prompt_logprobs=best, logprobs=best)
        one, two = llm.generate(prompts, params)
        assert one.prompt_logprobs == [None]
        assert 8 in two.prompt_logprobs[1]
"""


@pytest.mark.slow
def test_llm_scores_a_prompt_of_one_token(tiny_llama, tmp_path):
    (tmp_path / "score.py").write_text(_SCORE)
    command = [sys.executable, tmp_path / "score.py", tiny_llama]
    subprocess.run(command, env=servers.watched_environment(tmp_path), check=True, timeout=300)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_engine_ends_when_the_server_is_killed(tiny_llama, tmp_path):
    with servers.serving(tiny_llama, tmp_path, *FLAGS) as server:
        children = server.processes[1:]
        server.process.kill()
        assert children and not servers.kill_survivors(children)


@pytest.mark.slow
def test_a_default_server_is_on_loopback_and_fails_when_its_engine_is_killed(tiny_llama, tmp_path):
    with servers.serving(tiny_llama, tmp_path, *FLAGS, host=None) as server:
        sockets = (each for process in server.processes for each in process.net_connections())
        listening = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
        assert listening == {"127.0.0.1"}
        assert "--host 0.0.0.0 --api-key KEY" in server.log
        (engine,) = (each for each in server.processes if "EngineCore" in " ".join(each.cmdline()))
        engine.kill()
        assert server.process.wait(60) == 1
        assert "The engine died" in server.log
