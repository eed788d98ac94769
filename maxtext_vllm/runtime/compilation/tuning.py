"""Lets XLA choose how the weights and the KV cache lie in memory, for the decode step."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
from jax.experimental.layout import Format, Layout

from maxtext_vllm.model.blocks.block import Carry
from maxtext_vllm.runtime.model_runner import ModelRunner


def preferred_formats(layer: Any, weights: Any, carry: Carry, cache: Any, batch: Any) -> Any:
    """Returns the memory layouts that XLA prefers for one layer's weights and cache.

    The arguments need only shapes and shardings.
    """
    free = jax.tree.map(lambda leaf: Format(Layout.AUTO, leaf.sharding), (weights, cache))
    program = jax.jit(
        layer,
        in_shardings=(free[0], None, free[1], None),
        out_shardings=(None, free[1], None),
        donate_argnums=2,
    )
    formats, _ = program.lower(weights, carry, cache, batch).compile().input_formats
    return formats[0], formats[2]


def choose_layouts(runner: ModelRunner, num_tokens: int, options: Mapping[str, Any]) -> None:
    """Moves every layer's arrays to XLA's preferred layouts, and has the programs keep those."""
    size = runner.token_buckets.fit(min(num_tokens, runner.token_buckets.largest))
    arguments = runner.block_tables.take(), runner.sampler.last_tokens, runner.step_inputs(size)
    carry, batches, layer_inputs, _ = runner.programs.embed(runner.weights.outer, *arguments)
    carry = carry._replace(layer_input=next(iter(layer_inputs), None))
    caches, routes = runner.kv_cache.pools, runner.kv_cache.layout.routes

    @functools.cache
    def formats_for(layer: Any, tree: Any, leaves: tuple[Any, ...]) -> Any:
        weights, cache = jax.tree.unflatten(tree, leaves)
        return preferred_formats(layer, weights, carry, cache, routes[0].batch(batches))

    for index, (layer, route) in enumerate(zip(runner.programs.layers, routes, strict=True)):
        arrays = runner.weights.layers[index], caches[route.pool]
        leaves, tree = jax.tree.flatten(arrays)
        shapes = tuple(jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding) for a in leaves)
        weights, caches[route.pool] = jax.tree.map(_move, arrays, formats_for(layer, tree, shapes))
        runner.weights.layers[index].update(weights)
    runner.kv_cache.formats = tuple(jax.tree.map(lambda array: array.format, caches))
    runner.set_programs(options)


def _move(array: Any, chosen: Format) -> Any:
    same = chosen.layout in (None, array.format.layout)
    return array if same else jax.device_put(array, Format(chosen.layout, array.sharding))
