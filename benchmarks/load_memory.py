"""Peak host memory while loading a model of Llama 3.2 1B's shape, from each format. Linux only."""

import concurrent.futures
import multiprocessing
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp

from benchmarks.common import report
from maxtext_vllm.config import make_config
from maxtext_vllm.families import read_config
from maxtext_vllm.runtime.serving_weights import prepare_weights
from maxtext_vllm.runtime.weight_preparer import WeightPreparer
from maxtext_vllm.sharding import serving_mesh
from maxtext_vllm.weights import convert, writers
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
    writers.write_huggingface(root / "hf", config, RandomWeights(config, jnp.bfloat16).tensors())
    convert.to_maxtext(ModelFiles(root / "hf"), make_config({}), root / "maxtext")


def resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])


def load(root: Path, checkpoint: Path | None) -> tuple[int, int]:
    mesh = serving_mesh()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    idle = resident("VmRSS")
    source = open_weights(
        CONFIG, ModelFiles(root / "hf"), make_config({"load_parameters_path": checkpoint})
    )
    served = prepare_weights(source, WeightPreparer(source.config, mesh, make_config({})))
    return sum(leaf.nbytes for leaf in jax.tree.leaves(served)), resident("VmHWM") - idle


def main() -> None:
    spawn = multiprocessing.get_context("spawn")
    fresh = concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1)
    rows = []
    with fresh, tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        fresh.submit(write, root).result()
        for name, checkpoint in ("safetensors", None), ("Orbax, scanned", root / "maxtext"):
            size, peak = fresh.submit(load, root, checkpoint).result()
            rows.append([name, f"{size / 2**30:.2f}", f"{peak / 2**30:.2f}", f"{peak / size:.2f}x"])
    report(["Format", "Served, GiB", "Peak above idle, GiB", "Ratio"], rows)


if __name__ == "__main__":
    main()
