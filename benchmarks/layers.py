"""Scanned, unrolled, or one program called repeatedly: compile time and decode step time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.common import MODEL, median_times, report, timed
from maxtext_vllm.families import read_config
from maxtext_vllm.runtime import batching, programs
from maxtext_vllm.runtime.layout import Layout
from maxtext_vllm.runtime.step import Limits, Runtime
from maxtext_vllm.sharding import serving_mesh
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.load import served_weights
from maxtext_vllm.weights.source import RandomWeights


def main() -> None:
    config = read_config(ModelFiles(MODEL).config())
    layout = Layout(config, serving_mesh(), jnp.float32)
    runtime = Runtime(layout, Limits(page_size=16, max_length=256, max_sequences=1, max_tokens=1))
    served = served_weights(RandomWeights(config, jnp.bfloat16), layout)
    runtime.set_weights(served)
    layer, each, split = config.layers[0], runtime.layer_weights, layout.split
    program = programs.layer_function(layer, runtime.kernels[0], split, split.spec(()))
    x = jax.device_put(jnp.ones((1, layer.embed_dim)), split.sharding("tokens"))
    batch = jax.device_put(batching.pack([batching.Run([0], 160, range(16))], 1, 1, 16))

    def pool() -> Any:
        runtime.allocate(16)
        return jax.tree.map(jnp.zeros_like, runtime.pool)

    def in_groups(size: int) -> Callable[..., Any]:
        group = programs.layers_program((program,) * size, split)

        def run(layers: Any, pages: Any, x: Any, batch: Any) -> Any:
            for i in range(0, len(layers), size):
                x, pages[i : i + size] = group(layers[i : i + size], x, pages[i : i + size], batch)
            return x, pages

        return run

    def scanned(layers: Any, pages: Any, x: Any, batch: Any) -> Any:
        return jax.lax.scan(lambda x, item: program(item[0], x, item[1], batch), x, (layers, pages))

    def stack(trees: list[Any]) -> Any:
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)

    def stepper(function: Callable[..., Any], layers: Any, pages: Any) -> Callable[[], None]:
        def step() -> None:
            nonlocal pages
            _, pages = jax.block_until_ready(function(layers, pages, x, batch))

        return step

    jax.eval_shape(program, each[0], x, pool()[0], batch)  # All share this trace.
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
