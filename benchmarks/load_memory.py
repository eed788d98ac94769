"""Peak host memory while loading a model of Llama 3.2 1B's shape, from each format. Linux only."""

import concurrent.futures
import functools
import multiprocessing
import socket
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp

from benchmarks.common import report
from maxtext_vllm.compat.jax.gloo_address import bind_gloo_to
from maxtext_vllm.config import make_config
from maxtext_vllm.families import read_config
from maxtext_vllm.runtime.weights.serving_weights import prepare_weights
from maxtext_vllm.runtime.weights.weight_preparer import WeightPreparer
from maxtext_vllm.sharding import serving_mesh
from maxtext_vllm.source import parameter_count
from maxtext_vllm.weights.export import convert, writers
from maxtext_vllm.weights.fingerprint import fingerprint
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.load import open_weights
from maxtext_vllm.weights.random_weights import RandomWeights

CONFIG = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}


def write(root: Path) -> None:
    config = read_config(CONFIG)
    (root / "hf").mkdir()
    writers.write_json(root / "hf/config.json", CONFIG)
    tensors = RandomWeights(config, jnp.bfloat16).tensors()
    writers.write_huggingface(root / "hf", writers.their_tensors(config, tensors))
    convert.to_maxtext(ModelFiles(root / "hf"), make_config({}), root / "maxtext")


def resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])


def load(root: Path, checkpoint: Path | None, address: str, hosts: int, rank: int) -> int:
    """The peak above this process's idle memory. With several hosts, each has two devices."""
    if hosts > 1:
        jax.config.update("jax_num_cpu_devices", 2)
        jax.distributed.initialize(
            address,
            hosts,
            rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
        bind_gloo_to("127.0.0.1")
    mesh = serving_mesh(jax.devices(), tensor=-1)
    settings = make_config({"load_parameters_path": checkpoint, "dtype": "bfloat16"})
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    idle = resident("VmRSS")
    files = ModelFiles(root / "hf")
    source = open_weights(CONFIG, files, settings)
    if hosts > 1:
        fingerprint(files, settings)
    prepare_weights(source, WeightPreparer(source.config, mesh, settings), progress=False)
    peak = resident("VmHWM") - idle
    jax.distributed.shutdown()
    return peak


def processes(count: int) -> concurrent.futures.ProcessPoolExecutor:
    spawn = multiprocessing.get_context("spawn")
    return concurrent.futures.ProcessPoolExecutor(count, spawn, max_tasks_per_child=1)


def highest_peak(root: Path, checkpoint: Path | None, hosts: int) -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with processes(hosts) as pool:
        return max(
            pool.map(functools.partial(load, root, checkpoint, address, hosts), range(hosts))
        )


def main() -> None:
    size = 2 * parameter_count(read_config(CONFIG))
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        with processes(1) as pool:
            pool.submit(write, root).result()
        for name, checkpoint in ("safetensors", None), ("Orbax, scanned", root / "maxtext"):
            peaks = [highest_peak(root, checkpoint, hosts) for hosts in (1, 4)]
            rows.append([name, *(f"{peak / 2**30:.2f} ({peak / size:.2f}x)" for peak in peaks)])
    title = f"Peak above idle, GiB, for {size / 2**30:.2f} GiB of weights"
    report(["Format", "One host", "The highest of four hosts"], rows, title)


if __name__ == "__main__":
    main()
