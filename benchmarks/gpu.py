"""Steps through vLLM on one GPU, with its default flags and random weights.

Each is given as a share of its floor: the longer of reading weights and cache once, and the
arithmetic, at the bandwidth and FLOP/s that this run measures.
"""

import argparse
import functools
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.common import median_times, report, timed
from tests.helpers import published

MODELS = {
    "llama-8b": published.LLAMA_8B | {"architectures": ["LlamaForCausalLM"]},
    "qwen-30b-a3b": published.QWEN_30B | {"architectures": ["Qwen3MoeForCausalLM"]},
}
SAMPLED = {"temperature": 0.8, "top_p": 0.95, "logprobs": 0}
STEPS = 32


class Case(NamedTuple):
    """A prefill of `context` tokens, or a decode step that follows so many."""

    kind: str
    sequences: int
    context: int


CASES = (
    Case("prefill", 1, 2048),
    Case("prefill", 1, 16_384),
    Case("decode", 1, 1024),
    Case("decode", 1, 16_384),
    Case("decode", 64, 1024),
    Case("decode", 256, 1024),
    Case("sampled decode", 256, 1024),
)


class Hardware(NamedTuple):
    name: str
    bytes_a_second: float
    flop_a_second: float


def measure_hardware() -> Hardware:
    """The product is of random numbers, since zeros and ones draw less power and run faster."""
    import jax
    import jax.numpy as jnp

    wide = jnp.ones((2**17, 2**13), jnp.float32)
    square = jax.random.normal(jax.random.key(0), (8192, 8192), jnp.bfloat16)
    cases = {
        "read": functools.partial(jax.jit(lambda x: x.sum(axis=1)), wide),
        "product": functools.partial(jax.jit(lambda x: x @ x), square),
    }
    times = {
        name: median_times({name: lambda f=f: jax.block_until_ready([f() for _ in range(20)])}, 3)
        for name, f in cases.items()
    }
    return Hardware(
        name=jax.devices()[0].device_kind,
        bytes_a_second=20 * wide.nbytes / times["read"]["read"],
        flop_a_second=20 * 2 * 8192**3 / times["product"]["product"],
    )


def floor(config: dict[str, Any], case: Case, hardware: Hardware) -> float:
    """Seconds. Every expert is taken to be as likely as any other."""
    embed = config["hidden_size"]
    layers = config["num_hidden_layers"]
    heads = config["num_attention_heads"]
    kv_heads = config["num_key_value_heads"]
    dim = config.get("head_dim", embed // heads)
    experts = config.get("num_experts", 1)
    top_k = config.get("num_experts_per_tok", 1)
    projections = 2 * embed * dim * (heads + kv_heads)
    expert = 3 * embed * config.get("moe_intermediate_size", config["intermediate_size"])
    head = embed * config["vocab_size"]

    tokens = case.context if case.kind == "prefill" else case.sequences
    keys_seen = case.context / 2 if case.kind == "prefill" else case.context
    experts_read = experts * (1 - (1 - top_k / experts) ** tokens)
    cached = case.sequences * case.context * 2 * kv_heads * dim
    numbers_read = layers * (projections + experts_read * expert + cached) + head
    per_token = layers * (projections + top_k * expert + 2 * heads * dim * keys_seen)
    flop = 2 * (tokens * per_token + case.sequences * head)
    return max(2 * numbers_read / hardware.bytes_a_second, flop / hardware.flop_a_second)


class Engine:
    def __init__(self, config: dict[str, Any], arguments: dict[str, Any]) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        from vllm import LLM

        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            self.llm = LLM(folder, load_format="dummy", skip_tokenizer_init=True, **arguments)
        cache = self.llm.llm_engine.vllm_config.cache_config
        self.cache_tokens = cache.num_gpu_blocks * cache.block_size
        self._rng = np.random.default_rng(0)

    def prompts(self, case: Case) -> list[dict[str, list[int]]]:
        ids = self._rng.integers(300, 90_000, (case.sequences, case.context))
        return [{"prompt_token_ids": row} for row in ids.tolist()]

    def generate(self, prompts: list[Any], count: int, case: Case) -> float:
        from vllm import SamplingParams

        options = SAMPLED if case.kind == "sampled decode" else {"temperature": 0}
        params = SamplingParams(max_tokens=count, ignore_eos=True, detokenize=False, **options)
        return timed(lambda: self.llm.generate(prompts, params, use_tqdm=False))

    def turns(self, case: Case) -> Iterator[float]:
        """The seconds of one step, again and again."""
        prompts = self.prompts(case)
        self.generate(prompts, 2, case)
        while True:
            if case.kind == "prefill":
                yield self.generate(self.prompts(case), 1, case)
            else:  # The prompts are prefix hits, and the difference takes out what they still cost.
                short = self.generate(prompts, 2, case)
                yield (self.generate(prompts, 2 + STEPS, case) - short) / STEPS


def measure(config: dict[str, Any], engine: Engine, hardware: Hardware, rounds: int) -> None:
    rows = []
    for case in CASES:
        title = f"{case.kind}, {case.sequences} x {case.context:,}"
        if case.sequences * (case.context + 2 * STEPS) > engine.cache_tokens:
            rows.append([title, "does not fit", "", ""])
            continue
        turns = engine.turns(case)
        times = [1e3 * next(turns) for _ in range(rounds)]
        median = statistics.median(times)
        least = 1e3 * floor(config, case, hardware)
        spread = f"{median:.2f} ({min(times):.2f}-{max(times):.2f})"
        rows.append([title, spread, f"{least:.2f}", f"{least / median:.0%}"])
    rates = (
        f"{hardware.bytes_a_second / 1e12:.2f} TB/s, {hardware.flop_a_second / 1e12:.0f} TFLOP/s"
    )
    report(["Step", "ms", "Floor, ms", "Share"], rows, f"{hardware.name}: {rates}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--layers", type=int, help="fewer leave more room for the KV cache")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--arguments", type=json.loads, default={}, help="for vllm.LLM, as JSON")
    args = parser.parse_args()
    config = MODELS[args.model] | {"max_position_embeddings": 32_768, "dtype": "bfloat16"}
    config["num_hidden_layers"] = args.layers or config["num_hidden_layers"]
    # In a process of its own, so that the engine starts JAX as it would for a user.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        hardware = pool.submit(measure_hardware).result()
    start = time.perf_counter()
    engine = Engine(config, args.arguments)
    print(f"Started in {time.perf_counter() - start:.0f} s; {engine.cache_tokens:,} cache tokens")
    measure(config, engine, hardware, args.rounds)


if __name__ == "__main__":
    main()
