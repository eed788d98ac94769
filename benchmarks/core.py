"""The step alone, with random weights of Llama 3.1 8B's shapes and no vLLM, on any device.

Decode is given as a share of the measured memory bandwidth, and prefill of the measured FLOP/s.
"""

import argparse
import functools
import math

import jax
import jax.numpy as jnp

from benchmarks.common import median_times, report
from benchmarks.limits import measure_hardware
from maxtext_vllm import initialize
from maxtext_vllm.families import read_config
from maxtext_vllm.model.transformer import EMBEDDING
from maxtext_vllm.runtime.batching import SequenceChunk
from maxtext_vllm.runtime.model_runner import Limits, ModelRunner
from maxtext_vllm.sharding import serving_mesh
from maxtext_vllm.source import model_shapes
from maxtext_vllm.weights.random_weights import RandomWeights

CONFIG = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32, help="fewer suit a small machine")
    parser.add_argument("--prompt", type=int, default=2048)
    args = parser.parse_args()
    config = read_config({**CONFIG, "num_hidden_layers": args.layers})
    limits = Limits(max_length=args.prompt + 1, max_sequences=1, max_tokens=args.prompt)
    source = RandomWeights(config, jnp.bfloat16)
    runner = ModelRunner.build(source, serving_mesh(), limits, initialize())
    bandwidth, peak = measure_hardware(runner.dtype, 2048 if runner.plan.on_cpu else 8192)
    pages = list(range(args.prompt // runner.page_size + 1))
    runner.kv_cache.allocate(len(pages))

    def step(start: int, count: int) -> None:
        outputs = runner.forward([SequenceChunk([0] * count, start, pages)], [count - 1])
        jax.block_until_ready([logits for _, logits in runner.logits(outputs, [count - 1])])

    prefill = median_times({"": functools.partial(step, 0, args.prompt)}, 3)[""]
    decode = median_times({"": functools.partial(step, args.prompt, 1)}, 15)[""]
    read = runner.weights.nbytes - runner.weights.outer[EMBEDDING].nbytes
    read += len(pages) * runner.kv_cache.page_bytes
    in_layers = sum(math.prod(s) for p, s in model_shapes(config).items() if "/layers_" in p)
    flop = 2 * args.prompt * (in_layers + args.layers * args.prompt * CONFIG["hidden_size"])
    rows = [
        ["decode, GB/s", 1e3 * decode, read / decode / 1e9, bandwidth / 1e9],
        ["prefill, GFLOP/s", 1e3 * prefill, flop / prefill / 1e9, peak / 1e9],
    ]
    print(f"{jax.devices()[0].device_kind}, {args.layers} layers, {args.prompt} tokens")
    table = [[name, *(f"{x:.1f}" for x in xs), f"{xs[1] / xs[2]:.0%}"] for name, *xs in rows]
    report(["", "ms", "Reached", "Limit", "Share"], table)


if __name__ == "__main__":
    main()
