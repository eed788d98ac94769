"""The compiled programs of a forward pass: embed, the layers, select rows; and the head.

An accelerator runs the first three as one program. A CPU calls them in turn, with a program for
every few layers, so that compile time does not grow with depth. Neither scans the layers: that
copies every layer's weights out of their stack. docs/performance.md has the measurements.
"""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from maxtext_vllm.backends.paged import KVPages
from maxtext_vllm.backends.xla.matmul import lora_lookup, lora_matmul
from maxtext_vllm.lora.method import LORA, LoraStacks
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.model.batch import ForwardBatch
from maxtext_vllm.model.blocks.block import Carry, apply_layers
from maxtext_vllm.model.transformer import EMBEDDING, Transformer
from maxtext_vllm.model.vision.merging import by_pair, merged
from maxtext_vllm.runtime import cuda_graphs
from maxtext_vllm.runtime.batching import Rewinds, StepInputs, placeholder
from maxtext_vllm.runtime.joined import Joined
from maxtext_vllm.runtime.kv_cache.cache_layout import Route
from maxtext_vllm.runtime.paged_layer import Activations, with_weights
from maxtext_vllm.runtime.sharding_plan import ShardingPlan
from maxtext_vllm.runtime.token_slots import recall
from maxtext_vllm.runtime.weights.serving_weights import Weights

type Program = Any  # What `jax.jit` gives. Its declared type is not hashable.
type Options = tuple[tuple[str, Any], ...]
type Experts = list[Int[Array, "tokens top_k"] | None]  # By layer, where they are asked for.
type HeadLora = tuple[LoraStacks, Any]  # With each row's slot.

# In a short step, calling a program costs a good part of running one layer. The layers of one
# program are a whole number of the model's repeating pattern, if it has one of these.
_SHORT_STEP = 32
_LAYERS_TOGETHER = 6, 4, 5
_NARROW_MODEL = 1024  # Up to this width even those calls show in a step of one token.


class ForwardOutput(NamedTuple):
    hidden: Activations
    selected: Array  # The rows of `hidden` that logits are wanted for.
    caches: list[KVPages]
    block_tables: Array
    experts: Experts
    taps: list[Activations]


class Stage(NamedTuple):
    """Some layers, with the pools and the cache groups that they use."""

    layers: slice
    pools: tuple[int, ...]
    groups: tuple[int, ...]
    program: Program

    def run(
        self,
        weights: Sequence[Weights],
        carry: Carry,
        pools: list[KVPages],
        batches: Sequence[ForwardBatch],
        layer_inputs: Sequence[Array],
    ) -> tuple[Carry, Experts]:
        """Runs the stage's layers, and returns their output and their chosen experts.

        It updates `pools` at once, since the old ones are donated and a later stage may fail.
        """
        carry, written, experts = self.program(
            weights[self.layers],
            carry,
            [pools[index] for index in self.pools],
            [batches[group] for group in self.groups],
            layer_inputs[self.layers],
        )
        for index, pool in zip(self.pools, written, strict=True):
            pools[index] = pool
        return carry, experts


class ForwardPrograms:
    """The compiled programs of one model's forward pass.

    `formats` are the pools' layouts in memory, if not the default. `options` are XLA's.

    `taps` are layers whose inputs are wanted, so a stage starts at each. With `replayed`, the
    `whole` program becomes a CUDA graph.
    """

    def __init__(
        self,
        config: ModelConfig,
        dtype: jnp.dtype,
        plan: ShardingPlan,
        layers: Sequence[Program],
        routes: tuple[Route, ...],
        formats: tuple[Any, ...],
        options: Mapping[str, Any],
        taps: tuple[int, ...] = (),
        replayed: bool = False,
    ) -> None:
        flags = tuple(options.items())
        outer = _without_layers(config)
        self.layers = tuple(layers)
        self._narrow = config.vocab.embed_dim <= _NARROW_MODEL and len(layers) > _LAYERS_TOGETHER[0]
        self.embed = _embed_program(outer, len(layers), dtype, plan)
        self.select = _select_program(plan)
        self.head = _head_program(outer, plan, flags)
        self.whole = _whole_program(
            self.embed, self.layers, routes, plan, formats, flags, taps, replayed
        )

        def stage(part: slice) -> Stage:
            """Builds a stage. It renumbers pools and groups, so like stages share one program."""
            pools = tuple(dict.fromkeys(route.pool for route in routes[part]))
            groups = tuple(dict.fromkeys(group for r in routes[part] for group in r.groups))
            own = tuple(
                Route(pools.index(r.pool), *map(groups.index, r.groups)) for r in routes[part]
            )
            own_formats = tuple(formats[pool] for pool in pools) if formats else ()
            program = _layers_program(self.layers[part], own, plan, own_formats, flags)
            return Stage(part, pools, groups, program)

        self.one_by_one = list(map(stage, _parts(len(layers), 1)))
        together = next((n for n in _LAYERS_TOGETHER if _repeats(config, n)), _LAYERS_TOGETHER[0])
        ends = sorted({*(part.stop for part in _parts(len(layers), together)), 0, *taps})
        self._grouped = [stage(slice(*pair)) for pair in itertools.pairwise(ends)]

    def stages(self, num_tokens: int) -> list[Stage] | None:
        """Returns the stages of a pass, or None where a CPU too should run the `whole` program."""
        if num_tokens == 1 and self._narrow:
            return None
        return self._grouped if num_tokens <= _SHORT_STEP else self.one_by_one

    def distinct_stages(
        self, num_tokens: int, weights: Sequence[Weights], deepstack: int = 0
    ) -> list[Stage] | None:
        """Returns one stage for each program that a pass of this size compiles."""

        def key(stage: Stage) -> object:
            leaves, tree = jax.tree.flatten(weights[stage.layers])
            with_inputs = len(range(deepstack)[stage.layers])
            return stage.program, with_inputs, tree, *(leaf.dtype for leaf in leaves)

        stages = self.stages(num_tokens)
        return stages and list({key(stage): stage for stage in stages}.values())


def embedding_and_head(config: ModelConfig, plan: ShardingPlan, weights: Weights) -> Transformer:
    """Returns the model with no layers, its vocabulary padded to divide among the devices."""
    vocab = config.vocab
    (size,) = plan.shape(("vocab",), (vocab.size,))
    if size > vocab.size:
        vocab = dataclasses.replace(vocab, size=size, stored=vocab.stored or vocab.size)
    outer = dataclasses.replace(_without_layers(config), vocab=vocab)
    return with_weights(Transformer(outer), weights)


def run_layers(
    layers: Sequence[Program],
    routes: Sequence[Route],
    weights: Sequence[Weights],
    carry: Carry,
    pools: Sequence[KVPages],
    batches: Sequence[ForwardBatch],
    layer_inputs: Sequence[Array] = (),
    hidden_states: list[Array] | None = None,
) -> tuple[Carry, list[KVPages], Experts]:
    """Runs the layers, and returns their output, the written pools and the chosen experts.

    `batches` has one batch for each cache group.
    """
    experts: Experts = []

    def run(layer: Program, own: Weights, *arguments: Any) -> tuple[Carry, KVPages]:
        carry, cache, chosen = layer(own, *arguments)
        experts.append(chosen)
        return carry, cache

    bound = [functools.partial(run, *pair) for pair in zip(layers, weights, strict=True)]
    places = [route.pool for route in routes]
    by_layer = [route.batch(batches) for route in routes]
    carry, written = apply_layers(
        bound, carry, pools, places, by_layer, layer_inputs, hidden_states
    )
    return carry, written, experts


def _repeats(config: ModelConfig, period: int) -> bool:
    return config.layers[:period] == config.layers[period : 2 * period]


def _without_layers(config: ModelConfig) -> ModelConfig:
    return dataclasses.replace(config, layers=(), blocks=())


def _parts(count: int, together: int) -> list[slice]:
    whole = count // together * together if count >= 2 * together else 0
    grouped = [slice(i, i + together) for i in range(0, whole, together)]
    return grouped + [slice(i, i + 1) for i in range(whole, count)]


def _rewound(batch: ForwardBatch, rewinds: Rewinds, last_tokens: Array) -> ForwardBatch:
    """Returns the batch with each chunk moved back by the number in its `rewind` slot."""
    positions = batch.positions - recall(last_tokens, rewinds.tokens)
    by_sequence = recall(last_tokens, rewinds.sequences)
    if grouped := batch.grouped:
        # A group's padding has index 0, and must keep its length and position of 0.
        own_lens = jnp.maximum(grouped.seq_lens - by_sequence[grouped.sequences], 0)
        own_positions = jnp.minimum(grouped.positions, positions[grouped.tokens])
        grouped = grouped._replace(positions=own_positions, seq_lens=own_lens)
    seq_lens = batch.seq_lens - by_sequence
    return batch._replace(positions=positions, seq_lens=seq_lens, grouped=grouped)


@functools.cache
def _embed_program(outer: ModelConfig, depth: int, dtype: jnp.dtype, plan: ShardingPlan) -> Program:
    def embed(
        weights: Weights, tables: Array, last_tokens: Array, inputs: StepInputs
    ) -> tuple[Carry, list[ForwardBatch], list[Any], Array]:
        rows, places, pages = inputs.table_updates
        tables = tables.at[rows, places].set(pages, mode="drop")
        batch = inputs.batch
        if inputs.rewinds:
            batch = _rewound(batch, inputs.rewinds, last_tokens)
        if inputs.given and batch.rope_positions is not None:
            batch = batch._replace(
                rope_positions=by_pair(inputs.given.config, batch.rope_positions)
            )
        given = batch.token_ids
        token_ids = jnp.where(given < 0, last_tokens[jnp.maximum(placeholder(given), 0)], given)
        batches = [
            batch._replace(token_ids=token_ids, block_tables=tables[rows])
            for rows in inputs.table_rows
        ]
        model = embedding_and_head(outer, plan, weights)
        x = model.token_embedder(token_ids, dtype)
        if stacks := cast(Any, weights.get(EMBEDDING + LORA)):
            assert batch.lora_slots is not None
            update = lora_lookup(token_ids, stacks, batch.lora_slots)
            x = (x + update * outer.vocab.embedding_scale).astype(dtype)
        features = [inputs.features] if outer.vocab.draft_head else None
        if media := inputs.given:
            rows = media.table[media.rows]
            if outer.vocab.prompt_embeds_scale != 1:
                rows *= outer.vocab.prompt_embeds_scale
            x, features = merged(media.config, x, rows, media.rows >= 0, depth)
        layer_inputs = features or model.layer_inputs(token_ids, x)
        return Carry.first(outer.vocab, x), batches, layer_inputs, tables

    whole = plan.sharding()
    shardings = plan.sharding("tokens"), whole, whole, whole
    return jax.jit(embed, donate_argnames="tables", out_shardings=shardings)


@functools.cache
def _layers_program(
    layers: tuple[Program, ...],
    routes: tuple[Route, ...],
    plan: ShardingPlan,
    formats: tuple[Any, ...],
    options: Options,
) -> Program:
    program = functools.partial(run_layers, layers, routes)
    shardings = plan.sharding("tokens"), list(formats) or plan.sharding("devices"), plan.sharding()
    return jax.jit(
        program, donate_argnums=2, out_shardings=shardings, compiler_options=dict(options)
    )


@functools.cache
def _select_program(plan: ShardingPlan) -> Program:
    def select(x: Activations, indices: Int[Array, " rows"]) -> Float[Array, "rows embed"]:
        """Picks the rows that logits are wanted for.

        Inside the head, this would compile the head for every pair of token and row buckets.
        """
        return x[indices]

    return jax.jit(select, out_shardings=plan.sharding())


@functools.cache
def _whole_program(
    embed: Program,
    layers: tuple[Program, ...],
    routes: tuple[Route, ...],
    plan: ShardingPlan,
    formats: tuple[Any, ...],
    options: Options,
    taps: tuple[int, ...],
    replayed: bool,
) -> Program:
    def forward(
        outer: Weights,
        weights: Sequence[Weights],
        caches: Sequence[KVPages],
        tables: Array,
        last_tokens: Array,
        joined: Joined[StepInputs],
    ) -> ForwardOutput:
        if replayed:
            inputs = jax.eval_shape(Joined.apart, joined)
            like = jax.eval_shape(embed, outer, tables, last_tokens, inputs)[0].hidden
            held, *room = cuda_graphs.reserved(joined.integers, like, len(inputs.logits_indices))
            copy = cuda_graphs.copied_in(held, plan.mesh)
            joined = dataclasses.replace(joined, integers=copy)
        inputs = joined.apart()
        carry, batches, layer_inputs, tables = embed(outer, tables, last_tokens, inputs)
        hidden = [carry.hidden]
        carry, written, experts = run_layers(
            layers, routes, weights, carry, caches, batches, layer_inputs, hidden
        )
        x = carry.hidden
        tapped = [hidden[index] for index in taps]
        selected = x[inputs.logits_indices]
        if replayed:
            x, selected = map(cuda_graphs.written, room, (x, selected))
        return ForwardOutput(x, selected, written, tables, experts, tapped)

    cache_shardings = list(formats) or plan.sharding("devices")
    whole = plan.sharding()
    tokens = plan.sharding("tokens")
    shardings: list[Any] = [tokens, whole, cache_shardings, whole, whole, tokens]
    return jax.jit(
        forward,
        donate_argnames=("caches", "tables"),
        out_shardings=ForwardOutput(*shardings),
        compiler_options=dict(options) | (cuda_graphs.options(plan.mesh.size) if replayed else {}),
    )


@functools.cache
def _head_program(outer: ModelConfig, plan: ShardingPlan, options: Options) -> Program:
    def logits(
        weights: Weights, selected: Array, num_rows: Array, size: int, lora: HeadLora | None = None
    ) -> Array:
        model = embedding_and_head(outer, plan, weights)
        normed = model.decoder.final_norm(selected[:size])
        update = lora_matmul(normed, [jnp.zeros(())], *lora)[0] if lora else None
        scores = model.logits(normed, num_rows, update=update)
        # A head that predicts part of the vocabulary gives a weak type, which recompiles samplers.
        return scores.astype(scores.dtype)

    columns = plan.sharding(None, "vocab")
    return jax.jit(logits, static_argnums=3, out_shardings=columns, compiler_options=dict(options))
