"""Processes on loopback, with two CPU devices each, in place of hosts."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys

from tests.helpers import ROOT, models, servers

TWO_DEVICES = {"JAX_NUM_CPU_DEVICES": "2", "XLA_FLAGS": "--xla_backend_optimization_level=0"}
SMALL = "--max-model-len 128 --max-num-seqs 4 --max-num-batched-tokens 16 --enforce-eager".split()

# Each can be split eight ways. The vocabulary and the KV heads do not divide.
_SIZES = {
    "vocab_size": 49_151,
    "eos_token_id": 2,
    "num_attention_heads": 8,
    "intermediate_size": 64,
}
_FIELDS = {
    "dense": {"model_type": "llama"},
    "moe": {
        "model_type": "qwen3_moe",
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
    },
    "hybrid": {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 8,
    },
}


def model(kind, folder, tokenizer_folder):
    models.random_model(folder, **_FIELDS[kind], **_SIZES)
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copyfile(f"{tokenizer_folder}/{name}", folder / name)
    return folder


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def cluster(folders, root, *flags, size=None, ready=True, last_flags=(), environment=None):
    """`vllm serve` on a host for each model's folder. The last host alone gets `last_flags`."""
    size = size or len(folders)
    meeting = f"--nnodes {size} --master-addr 127.0.0.1 --master-port {free_port()}".split()
    variables = TWO_DEVICES | (environment or {})
    with contextlib.ExitStack() as stack:
        started = []
        for rank, folder in reversed(list(enumerate(folders))):
            own = [*SMALL, *meeting, "--node-rank", str(rank), *flags]
            own += ["--headless"] if rank else []
            own += last_flags if not started else ()
            (root / str(rank)).mkdir()
            waits = ready and not rank
            host = servers.serving(
                folder, root / str(rank), *own, environment=variables, ready=waits
            )
            started.insert(0, stack.enter_context(host))
        yield started


_JOIN = """
import sys
import jax
from maxtext_vllm.compat.jax.gloo_address import bind_gloo_to
address, count, rank = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
arguments = sys.argv[4:]
jax.distributed.initialize(
    address, count, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
)
bind_gloo_to("127.0.0.1")
"""


def run_on_each(count, script, *arguments, devices=2):
    """Python, in `count` processes of one JAX runtime. It finds `rank` and `arguments`."""
    address = f"127.0.0.1:{free_port()}"

    variables = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", _JOIN + script, address, str(count), str(rank), *arguments],
            cwd=ROOT,
            env=variables,
        )
        for rank in range(count)
    ]
    try:
        assert [process.wait(600) for process in processes] == [0] * count
    finally:
        for process in processes:
            process.kill()


def train(settings, command, meanwhile=lambda processes: None):
    """Runs a training command on two hosts, and returns their exit statuses."""
    from tests.helpers.train_rl import program

    meeting = {"coordinator_address": f"127.0.0.1:{free_port()}", "num_processes": 2}
    commands = (program(settings | meeting | {"process_id": rank}, command) for rank in (0, 1))
    processes = [subprocess.Popen(each, env=os.environ | TWO_DEVICES) for each in commands]
    try:
        meanwhile(processes)
        return [process.wait(600) for process in processes]
    finally:
        for process in processes:
            process.kill()
