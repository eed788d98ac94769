"""Scanned, unrolled, or one program called for each layer: compile time and decode step time."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.common import MODEL, median_times, report, timed
from maxtext_vllm.families import read_config
from maxtext_vllm.layers.block import Block
from maxtext_vllm.layers.parameters import weights
from maxtext_vllm.runtime import batching, programs
from maxtext_vllm.runtime.layout import Layout
from maxtext_vllm.runtime.step import Limits, Runtime
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.load import served_weights
from maxtext_vllm.weights.source import RandomWeights


def main() -> None:
    config = read_config(ModelFiles(MODEL).config())
    layout = Layout(config, jax.sharding.Mesh(np.array(jax.devices()[:1]), ("model",)), jnp.float32)
    runtime = Runtime(layout, Limits(page_size=16, max_length=256, max_sequences=1, max_tokens=1))
    served = served_weights(RandomWeights(config, jnp.bfloat16), layout)
    layer = config.layers[0]
    each = [
        {p: served[f"decoder/{block}/{p}"] for p in weights(Block(layer))}
        for block in config.blocks
    ]
    program = programs.layer_program(layer, runtime.kernels[0])
    x = jnp.ones((1, layer.embed_dim))
    batch = jax.device_put(batching.pack([batching.Run([0], 160, range(16))], 1, 1, 16))

    def pool() -> Any:
        return jax.tree.map(
            lambda page: jnp.zeros((16, *page.shape), page.dtype), runtime.page_shapes()
        )

    def one_by_one(layers: Any, pages: Any, x: Any, batch: Any) -> Any:
        for index, values in enumerate(layers):
            x, pages[index] = program(values, x, pages[index], batch)
        return x, pages

    def scanned(layers: Any, pages: Any, x: Any, batch: Any) -> Any:
        return jax.lax.scan(lambda x, item: program(item[0], x, item[1], batch), x, (layers, pages))

    def stack(trees: list[Any]) -> Any:
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)

    def stepper(function: Callable[..., Any], layers: Any, pages: Any) -> Callable[[], None]:
        def step() -> None:
            nonlocal pages
            _, pages = jax.block_until_ready(function(layers, pages, x, batch))

        return step

    jit = functools.partial(jax.jit, donate_argnums=1)
    cases = {
        "one program for each kind of layer": stepper(one_by_one, each, pool()),
        "unrolled": stepper(jit(one_by_one), each, pool()),
        "scanned": stepper(jit(scanned), stack(each), stack(pool())),
    }
    first = {name: timed(step) for name, step in cases.items()}
    rows = [
        [name, f"{first[name]:.1f}", f"{1e3 * t:.1f}"]
        for name, t in median_times(cases, 25).items()
    ]
    report(["Layers", "Compile, s", "Step, ms"], rows)


if __name__ == "__main__":
    main()
