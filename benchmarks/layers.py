"""Scanned, unrolled, or one program called repeatedly: compile time and decode step time."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.common import MODEL, median_times, report, timed
from maxtext_vllm import initialize
from maxtext_vllm.families import read_config
from maxtext_vllm.model.blocks.block import Carry
from maxtext_vllm.runtime.batching import SequenceChunk
from maxtext_vllm.runtime.forward import run_layers
from maxtext_vllm.runtime.kv_cache.cache_layout import Route
from maxtext_vllm.runtime.model_runner import Limits, ModelRunner
from maxtext_vllm.sharding import serving_mesh
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.random_weights import RandomWeights


def main() -> None:
    config = read_config(ModelFiles(MODEL).config())
    limits = Limits(max_length=256, max_sequences=1, max_tokens=1)
    source = RandomWeights(config, jnp.bfloat16)
    runner = ModelRunner.build(source, serving_mesh(), limits, initialize(dtype="float32"))
    each = runner.weights.layers
    program = runner.programs.layers[0]
    inputs = runner.step_inputs(1, [SequenceChunk([0], 160, list(range(16)))])
    arguments = runner.block_tables.take(), runner.sampler.last_tokens, inputs
    x, batch, *_ = runner.programs.embed(runner.weights.outer, *arguments)

    def pool() -> Any:
        runner.kv_cache.allocate(16)
        return jax.tree.map(jnp.zeros_like, runner.kv_cache.pools)

    def in_groups(size: int) -> Callable[..., Any]:
        routes = [Route(pool=index, group=0) for index in range(size)]
        group = jax.jit(functools.partial(run_layers, (program,) * size, routes), donate_argnums=2)

        def run(layers: Any, pages: Any, x: Any, batch: Any) -> Any:
            for i in range(0, len(layers), size):
                part = slice(i, i + size)
                x, pages[part], _ = group(layers[part], x, pages[part], batch)
            return x, pages

        return run

    def scanned(layers: Any, pages: Any, x: Any, batch: Any) -> Any:
        def one(carry: Carry, item: Any) -> Any:
            return program(item[0], carry, item[1], batch[0])[:2]

        return jax.lax.scan(one, x, (layers, pages))

    def stack(trees: list[Any]) -> Any:
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)

    def stepper(function: Callable[..., Any], layers: Any, pages: Any) -> Callable[[], None]:
        def step() -> None:
            nonlocal pages
            _, pages = jax.block_until_ready(function(layers, pages, x, batch))

        return step

    jax.eval_shape(program, each[0], Carry(x), pool()[0], batch[0])  # All share this trace.
    cases = {
        "one program, called for each layer": stepper(in_groups(1), each, pool()),
        "one program, called for each six": stepper(in_groups(6), each, pool()),
        "unrolled": stepper(in_groups(len(each)), each, pool()),
        "scanned": stepper(jax.jit(scanned, donate_argnums=1), stack(each), stack(pool())),
    }
    first = {name: timed(step) for name, step in cases.items()}
    rows = [
        [name, f"{first[name]:.1f}", f"{1e3 * t:.1f}"]
        for name, t in median_times(cases, 25).items()
    ]
    report(["Layers", "Compile, s", "Step, ms"], rows)


if __name__ == "__main__":
    main()
