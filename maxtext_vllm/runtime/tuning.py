"""Lets XLA choose how the weights and the pool lie in memory, for the decode step."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
from jax.experimental.layout import Format, Layout

from maxtext_vllm.runtime.step import Runtime


def preferred_formats(function: Any, weights: Any, x: Any, pages: Any, batch: Any) -> Any:
    """For one layer's weights and pages. The arguments need only shapes and shardings."""
    free = jax.tree.map(lambda leaf: Format(Layout.AUTO, leaf.sharding), (weights, pages))
    program = jax.jit(
        function,
        in_shardings=(free[0], None, free[1], None),
        out_shardings=(None, free[1]),
        donate_argnums=2,
    )
    formats, _ = program.lower(weights, x, pages, batch).compile().input_formats
    return formats[0], formats[2]


def choose_layouts(runtime: Runtime, tokens: int, options: Mapping[str, Any]) -> None:
    """Moves every layer's arrays, and has the programs keep the pool as it then lies."""
    size = runtime.token_buckets.fit(min(tokens, runtime.token_buckets.largest))
    x, batch = runtime.embed(runtime.end_weights, runtime.pack([], size))

    @functools.cache
    def formats_for(function: Any, tree: Any, leaves: tuple[Any, ...]) -> Any:
        weights, pages = jax.tree.unflatten(tree, leaves)
        return preferred_formats(function, weights, x, pages, batch)

    for index, function in enumerate(runtime.functions):
        arrays = runtime.layer_weights[index], runtime.pool[index]
        leaves, tree = jax.tree.flatten(arrays)
        shapes = tuple(jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding) for a in leaves)
        weights, runtime.pool[index] = jax.tree.map(
            _move, arrays, formats_for(function, tree, shapes)
        )
        runtime.layer_weights[index].update(weights)
    formats = tuple(jax.tree.map(lambda array: array.format, runtime.pool))
    runtime.set_programs(formats, tuple(options.items()))


def _move(array: Any, chosen: Format) -> Any:
    same = chosen.layout in (None, array.format.layout)
    return array if same else jax.device_put(array, Format(chosen.layout, array.sharding))
