"""The compiled programs of a forward pass: embed, the layers, select rows; and the head.

An accelerator runs the first three as one program. A CPU calls them in turn, with a program for
every few layers, so that compile time does not grow with depth. Neither scans the layers: that
copies every layer's weights out of their stack. docs/performance.md has the measurements.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from maxtext_vllm.architecture import ModelConfig
from maxtext_vllm.backends.paged import KVPages
from maxtext_vllm.batch import ForwardBatch
from maxtext_vllm.layers.block import apply_layers
from maxtext_vllm.runtime.batching import PackedChunks, placeholder
from maxtext_vllm.runtime.paged_layer import Activations, with_weights
from maxtext_vllm.runtime.serving_weights import Weights
from maxtext_vllm.runtime.sharding_plan import ShardingPlan
from maxtext_vllm.transformer import Transformer

type Program = Any  # What `jax.jit` gives. Its declared type is not hashable.
type Options = tuple[tuple[str, Any], ...]

# In a short step, calling a program costs a good part of running one layer. Six layers are a whole
# number of every family's repeating pattern.
_SHORT_STEP = 16
_LAYERS_TOGETHER = 6


class StepInputs(NamedTuple):
    """All that the host sends for a pass. `BlockTables.assign` gives the rows and the updates."""

    chunks: PackedChunks
    table_rows: Any
    table_updates: Any
    logits_indices: Any


class Stage(NamedTuple):
    layers: slice
    program: Program


class ForwardPrograms:
    """`formats` are those of the layers' caches, if not the default. `options` are XLA's."""

    def __init__(
        self,
        config: ModelConfig,
        dtype: jnp.dtype,
        plan: ShardingPlan,
        layers: Sequence[Program],
        formats: tuple[Any, ...],
        options: Mapping[str, Any],
    ) -> None:
        flags = tuple(options.items())
        outer = _without_layers(config)
        self.layers = tuple(layers)
        self.embed = _embed_program(outer, dtype, plan)
        self.select = _select_program(plan)
        self.head = _head_program(outer, plan, flags)
        self.whole = _whole_program(self.embed, self.layers, plan, formats, flags)

        def stage(part: slice) -> Stage:
            return Stage(part, _layers_program(self.layers[part], plan, formats[part], flags))

        self.one_by_one = list(map(stage, _parts(len(layers), 1)))
        self._grouped = list(map(stage, _parts(len(layers), _LAYERS_TOGETHER)))

    def stages(self, num_tokens: int) -> list[Stage]:
        return self._grouped if num_tokens <= _SHORT_STEP else self.one_by_one

    def distinct_stages(self, num_tokens: int, weights: Sequence[Weights]) -> list[Stage]:
        """One stage for each program that a pass of this size compiles."""

        def key(stage: Stage) -> object:
            leaves, tree = jax.tree.flatten(weights[stage.layers])
            return stage.program, tree, *(leaf.dtype for leaf in leaves)

        return list({key(stage): stage for stage in self.stages(num_tokens)}.values())


def embedding_and_head(config: ModelConfig, plan: ShardingPlan, weights: Weights) -> Transformer:
    """A model with no layers, over a vocabulary that is padded to divide."""
    vocab = config.vocab
    (size,) = plan.shape(("vocab",), (vocab.size,))
    if size > vocab.size:
        vocab = dataclasses.replace(vocab, size=size, stored=vocab.stored or vocab.size)
    outer = dataclasses.replace(_without_layers(config), vocab=vocab)
    return with_weights(Transformer(outer), weights)


def run_layers(
    layers: Sequence[Program],
    weights: Sequence[Weights],
    x: Activations,
    caches: Sequence[KVPages],
    batch: ForwardBatch,
) -> tuple[Activations, list[KVPages]]:
    bound = [functools.partial(layer, own) for layer, own in zip(layers, weights, strict=True)]
    return apply_layers(bound, x, caches, batch)


def _without_layers(config: ModelConfig) -> ModelConfig:
    return dataclasses.replace(config, layers=(), blocks=())


def _parts(count: int, together: int) -> list[slice]:
    whole = count // together * together if count >= 2 * together else 0
    grouped = [slice(i, i + together) for i in range(0, whole, together)]
    return grouped + [slice(i, i + 1) for i in range(whole, count)]


@functools.cache
def _embed_program(outer: ModelConfig, dtype: jnp.dtype, plan: ShardingPlan) -> Program:
    def embed(
        weights: Weights, tables: Array, last_tokens: Array, inputs: StepInputs
    ) -> tuple[Activations, ForwardBatch, Array]:
        rows, places, pages = inputs.table_updates
        tables = tables.at[rows, places].set(pages, mode="drop")
        given = inputs.chunks.token_ids
        token_ids = jnp.where(given < 0, last_tokens[jnp.maximum(placeholder(given), 0)], given)
        batch = ForwardBatch(token_ids, *inputs.chunks[1:], tables[inputs.table_rows])
        x = embedding_and_head(outer, plan, weights).token_embedder(token_ids, dtype)
        return x, batch, tables

    shardings = plan.sharding("tokens"), plan.sharding(), plan.sharding()
    return jax.jit(embed, donate_argnames="tables", out_shardings=shardings)


@functools.cache
def _layers_program(
    layers: tuple[Program, ...], plan: ShardingPlan, formats: tuple[Any, ...], options: Options
) -> Program:
    program = functools.partial(run_layers, layers)
    shardings = plan.sharding("tokens"), list(formats) or plan.sharding("devices")
    return jax.jit(
        program, donate_argnums=2, out_shardings=shardings, compiler_options=dict(options)
    )


@functools.cache
def _select_program(plan: ShardingPlan) -> Program:
    def select(x: Activations, indices: Int[Array, " rows"]) -> Float[Array, "rows embed"]:
        """Apart from the head, which would be compiled for every pair of token and row buckets."""
        return x[indices]

    return jax.jit(select, out_shardings=plan.sharding())


@functools.cache
def _whole_program(
    embed: Program,
    layers: tuple[Program, ...],
    plan: ShardingPlan,
    formats: tuple[Any, ...],
    options: Options,
) -> Program:
    def forward(
        outer: Weights,
        weights: Sequence[Weights],
        caches: Sequence[KVPages],
        tables: Array,
        last_tokens: Array,
        inputs: StepInputs,
    ) -> tuple[Activations, Array, list[KVPages], Array]:
        x, batch, tables = embed(outer, tables, last_tokens, inputs)
        x, caches = run_layers(layers, weights, x, caches, batch)
        return x, x[inputs.logits_indices], caches, tables

    cache_shardings = list(formats) or plan.sharding("devices")
    return jax.jit(
        forward,
        donate_argnames=("caches", "tables"),
        out_shardings=(plan.sharding("tokens"), plan.sharding(), cache_shardings, plan.sharding()),
        compiler_options=dict(options),
    )


@functools.cache
def _head_program(outer: ModelConfig, plan: ShardingPlan, options: Options) -> Program:
    def logits(weights: Weights, selected: Array, num_rows: Array, size: int) -> Array:
        model = embedding_and_head(outer, plan, weights)
        normed = model.decoder.decoder_norm(selected[:size])
        return model.logits(normed, num_rows)[:, : outer.vocab.size]

    return jax.jit(
        logits, static_argnums=3, out_shardings=plan.sharding(), compiler_options=dict(options)
    )
