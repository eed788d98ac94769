"""A step of 256 tokens should cost little more with 2 of 32 experts chosen than with 2 of 4."""

import functools
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.common import median_times, report
from maxtext_vllm import initialize
from maxtext_vllm.families import read_config
from maxtext_vllm.runtime.batching import SequenceChunk
from maxtext_vllm.runtime.model_runner import Limits, ModelRunner
from maxtext_vllm.sharding import serving_mesh
from maxtext_vllm.weights.random_weights import RandomWeights

TOKENS, EMBED, WIDTH = 256, 512, 1024
CONFIG = {
    "model_type": "mixtral",
    "vocab_size": 1024,
    "hidden_size": EMBED,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_experts_per_tok": 2,
}


def step(experts: int, *, kernels: bool) -> Callable[[], object]:
    os.environ["MAXTEXT_VLLM_CPU_KERNELS"] = str(int(kernels))
    config = read_config({**CONFIG, "num_local_experts": experts})
    source = RandomWeights(config, jnp.bfloat16)
    limits = Limits(max_length=TOKENS, max_sequences=1, max_tokens=TOKENS)
    settings = initialize(dtype="float32")
    runner = ModelRunner.build(source, serving_mesh(), limits, settings, progress=False)
    pages = list(range(TOKENS // runner.page_size))
    runner.kv_cache.allocate(len(pages))
    chunk = SequenceChunk(np.random.default_rng(0).permutation(1024)[:TOKENS].tolist(), 0, pages)
    return lambda: jax.block_until_ready(runner.forward([chunk]))


def ragged_dot(experts: int) -> Callable[[], object]:
    x, kernels = jnp.ones((2 * TOKENS, EMBED)), jnp.ones((experts, EMBED, WIDTH))
    sizes, product = jnp.full(experts, 2 * TOKENS // experts), jax.jit(jax.lax.ragged_dot)
    return lambda: jax.block_until_ready(product(x, kernels, sizes))


def main() -> None:
    cases = {
        "a step, with the CPU kernels": functools.partial(step, kernels=True),
        "a step, in plain XLA": functools.partial(step, kernels=False),
        "one `jax.lax.ragged_dot`": ragged_dot,
    }
    rows = []
    for name, make in cases.items():
        few, many = median_times({"4": make(4), "32": make(32)}, 11).values()
        rows.append([name, f"{1e3 * few:.0f}", f"{1e3 * many:.0f}", f"{many / few:.2f}x"])
    report(["", "2 of 4, ms", "2 of 32, ms", "Ratio"], rows)


if __name__ == "__main__":
    main()
