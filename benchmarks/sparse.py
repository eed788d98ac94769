"""One stream's decode step over a long context: with an indexer, and with dense attention.

Weights and the KV cache are random, so the chosen keys lie anywhere in the context.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.common import median_times, report
from maxtext_vllm import initialize
from maxtext_vllm.families import read_config
from maxtext_vllm.runtime.batching import SequenceChunk
from maxtext_vllm.runtime.model_runner import Limits, ModelRunner
from maxtext_vllm.sharding import serving_mesh
from maxtext_vllm.weights.random_weights import RandomWeights

# DeepSeek V3.2's sizes are the defaults. Its dense MLP is as large as a token's experts.
_DENSE_MLPS = {"first_k_dense_replace": 99, "vocab_size": 1024}
MODELS = {
    "One layer of DeepSeek V3.2": _DENSE_MLPS | {"num_hidden_layers": 1},
    "4 layers of width 1,024, with 16 heads": _DENSE_MLPS
    | {
        "hidden_size": 1024,
        "index_n_heads": 8,
        "intermediate_size": 2816,
        "num_attention_heads": 16,
        "num_hidden_layers": 4,
        "q_lora_rank": 384,
    },
}


def decoder(values: dict[str, Any], context: int) -> Callable[[], object]:
    source = RandomWeights(read_config(values), jnp.bfloat16)
    limits = Limits(max_length=context + 1, max_sequences=1, max_tokens=1)
    runner = ModelRunner.build(source, serving_mesh(), limits, initialize(), progress=False)
    pages = list(range(context // runner.page_size + 1))
    runner.kv_cache.allocate(len(pages))
    fill = functools.partial(jax.random.normal, jax.random.key(0))
    runner.kv_cache.pools = jax.tree.map(
        lambda pool: jax.device_put(fill(pool.shape, pool.dtype), pool.sharding),
        runner.kv_cache.pools,
    )

    def step() -> object:
        outputs = runner.forward([SequenceChunk([0], context, pages)], [0])
        return jax.block_until_ready([logits for _, logits in runner.logits(outputs, [0])])

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=32_768)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    kinds = {
        "Sparse, ms": {"model_type": "deepseek_v32"},
        "Dense, ms": {"model_type": "deepseek_v3"},
        "Every key by the sparse kernel, ms": {
            "model_type": "deepseek_v32",
            "index_topk": args.context + 1,
        },
    }
    rows = []
    for name, sizes in MODELS.items():
        steps = {kind: decoder(sizes | fields, args.context) for kind, fields in kinds.items()}
        sparse, *others = median_times(steps, args.rounds).values()
        rows.append(
            [name, f"{1e3 * sparse:.1f}", *(f"{1e3 * t:.1f}, {t / sparse:.2f}x" for t in others)]
        )
    report(["Model", *kinds], rows, f"At {args.context:,} tokens of context")


if __name__ == "__main__":
    main()
