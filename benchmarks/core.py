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
from maxtext_vllm.adapters import tpu
from maxtext_vllm.families import read_config
from maxtext_vllm.runtime.batching import Run
from maxtext_vllm.runtime.step import Limits, Runtime
from maxtext_vllm.sharding import serving_mesh
from maxtext_vllm.transformer import EMBEDDING
from maxtext_vllm.weights.load import layout_for, served_weights
from maxtext_vllm.weights.source import RandomWeights, model_shapes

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
    layout = layout_for(config, serving_mesh(), initialize())
    bandwidth, peak = measure_hardware(layout.dtype, 2048 if layout.on_cpu else 8192)
    size = 16 if layout.on_cpu else 64
    limits = Limits(size, args.prompt + 1, 1, args.prompt)
    runtime = Runtime(layout, limits, tpu.kernel_offer(layout.platform))
    runtime.set_weights(served_weights(RandomWeights(config, jnp.bfloat16), layout))
    pages = range(args.prompt // size + 1)
    runtime.allocate(len(pages))

    def step(start: int, count: int) -> None:
        hidden = runtime.forward([Run([0] * count, start, pages)])
        jax.block_until_ready(list(runtime.logits(hidden, [count - 1])))

    prefill = median_times({"": functools.partial(step, 0, args.prompt)}, 3)[""]
    decode = median_times({"": functools.partial(step, args.prompt, 1)}, 15)[""]
    read = runtime.weight_bytes - sum(x.nbytes for x in jax.tree.leaves(runtime.weights[EMBEDDING]))
    read += len(pages) * runtime.page_bytes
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
