"""Engines that offload or transfer their pages."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.helpers import models, servers
from tests.helpers import sparse_models as sparse
from tests.helpers.engines import core_of, engine, generate, runner_of
from tests.helpers.family_rows import ROWS
from tests.helpers.hosts import free_port
from tests.helpers.models import assert_close
from tests.helpers.runners import serving_on
from tests.helpers.served_logits import RAW, as_array

PROMPTS = [np.random.default_rng(n).integers(3, 256, n).tolist() for n in (70, 65, 96)]


def hybrid_model(folder):
    fields = {"full_attention_interval": 2, "num_hidden_layers": 4}
    return models.random_model(folder, "qwen3_5_text", **ROWS["qwen3_5_text"] | fields)


def model_named(name, folder):
    if name in sparse.FIELDS:
        return models.random_model(folder, name, **ROWS[name] | sparse.FIELDS[name])
    if name == "mistral":  # No layer keeps every page.
        return models.random_model(folder, name, sliding_window=24)
    return hybrid_model(folder) if name == "hybrid" else models.Fixture(name).hf


def assert_every_page_is_free(llm):
    core = core_of(llm)
    for _ in range(1000):
        if core.scheduler.has_requests() or core.batch_queue:
            llm.llm_engine.step()
    pool = core.scheduler.kv_cache_manager.block_pool
    assert pool.get_num_free_blocks() == pool.num_gpu_blocks - 1 and not core.scheduler.requests


def transfer_config(role, port, **extra):
    return {
        "kv_connector": "MaxTextConnector",
        "kv_role": role,
        "kv_port": port,
        "kv_connector_extra_config": extra,
    }


def with_role(model, root, role, port, *flags, **options):
    """A real server, in a new folder within `root`."""
    folder = Path(tempfile.mkdtemp(prefix=role, dir=root))
    config = json.dumps(transfer_config(role, port))
    return servers.serving(model, folder, "--kv-transfer-config", config, *flags, **options)


@contextlib.contextmanager
def router(root, prefill, decode):
    """The real vllm-router, on loopback."""
    port = free_port()
    command = [sys.executable, "-m", "vllm_router.launch_router", "--vllm-pd-disaggregation"]
    command += ["--prefill", prefill.url, "--decode", decode.url]
    command += f"--host 127.0.0.1 --port {port} --worker-startup-check-interval 1".split()
    command += f"--prometheus-host 127.0.0.1 --prometheus-port {free_port()}".split()
    folder = Path(tempfile.mkdtemp(prefix="router", dir=root))
    with (folder / "server.log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        server = servers.Server(f"http://127.0.0.1:{port}", process, folder)
        servers.await_health(server)
        yield server
    finally:
        process.kill()
        process.wait()


def events(server, **fields):
    """Yields each event of a streamed completion."""
    body = json.dumps({"model": "m", "temperature": 0, "stream": True, **fields}).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{server.url}/v1/completions", body, headers)
    with urllib.request.urlopen(request, timeout=300) as response:
        for line in response:
            if line.startswith(b"data: {"):
                yield json.loads(line[6:])


class Pair(NamedTuple):
    prefill: object
    decode: object
    computed: list  # The tokens of each chunk of a prompt on the decode side.

    @property
    def offers(self):
        return core_of(self.prefill).model_executor.driver_worker.worker.page_mover.offers

    def offer(self, prompt, **options):
        asked = {"kv_transfer_params": {"do_remote_decode": True, "remote_host": None}}
        (result,) = generate(self.prefill, [prompt], max_tokens=1, extra_args=asked, **options)
        return result.kv_transfer_params

    def answer(self, prompt, params, **options):
        self.computed.clear()
        extra = {"kv_transfer_params": params}
        options = {"max_tokens": 5, "logprobs": -1, "extra_args": extra, **options}
        return generate(self.decode, [prompt], **options)[0].outputs

    def refusal(self, params):
        (output,) = self.answer(PROMPTS[0], params)
        assert (output.finish_reason, self.computed) == ("error", [])
        return output.stop_reason

    def assert_right(self, folder, prompt, params, tokens_computed, **options):
        for output in self.answer(prompt, params, **options):
            expected = models.reference_rows(folder, prompt, output.token_ids)
            assert_close(as_array(output.logprobs), expected)
        assert sum(self.computed) in tokens_computed


def side(folder, role, port, flags, **extra):
    config = transfer_config(role, port, **extra)
    return engine(folder, **{"block_size": 16, "kv_transfer_config": config, **RAW, **flags})


@contextlib.contextmanager
def pair_of(folder, prefill=None, decode=None, other=None, backend=None, **extra):
    port, computed = free_port(), []
    with contextlib.ExitStack() as stack:
        with serving_on(backend) if backend else contextlib.nullcontext():
            producer = stack.enter_context(
                side(folder, "kv_producer", port, prefill or {}, **extra)
            )
        consumer = stack.enter_context(
            side(other or folder, "kv_consumer", port, decode or {}, **extra)
        )
        runner = runner_of(consumer)
        forward = runner.forward

        def counting(chunks, *arguments, **options):
            computed.extend(len(chunk.token_ids) for chunk in chunks)
            return forward(chunks, *arguments, **options)

        runner.forward = counting
        yield Pair(producer, consumer, computed)
        assert_every_page_is_free(producer)
        assert_every_page_is_free(consumer)


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
