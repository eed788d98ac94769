"""The compiled stages of a step: embed, some layers, pick rows, logits.

Layers are neither scanned nor all unrolled. A few are compiled together, and called once for each
set of weights. A scan copies every layer's weights out of their stack, and unrolling makes compile
time grow with depth; docs/performance.md has the measurements.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from maxtext_vllm.architecture import AttentionConfig, LayerConfig, ModelConfig
from maxtext_vllm.backends.paged import PagedAttention, Pages, RaggedBatch
from maxtext_vllm.layers.block import Block
from maxtext_vllm.layers.parameters import fill
from maxtext_vllm.layers.parameters import weights as weights_of
from maxtext_vllm.runtime.layout import Served
from maxtext_vllm.runtime.split import WIDE, Split
from maxtext_vllm.sharding import DATA, EXPERT
from maxtext_vllm.transformer import Transformer

type Weights = Mapping[str, Served]
type Activations = Float[Array, "tokens embed"]


@dataclasses.dataclass
class PagedTokens:
    """The `Tokens` of the paged step, on one device. Once it has attended, `pages` is new."""

    batch: RaggedBatch
    kernel: PagedAttention
    pages: Pages
    split: Split

    def _rank(self, axis: str) -> Array | int:
        return jax.lax.axis_index(axis) if self.split.size(axis) > 1 else 0

    @property
    def _count(self) -> int:
        return len(self.batch.positions) // self.split.size(DATA)

    def _own(self, x: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(x, self._rank(DATA) * self._count, self._count)

    @property
    def positions(self) -> Array:
        return self._own(self.batch.positions)

    @property
    def live(self) -> Array:
        return self.batch.starts[-1] - self._rank(DATA) * self._count

    def attend(
        self, config: AttentionConfig, q: Array, k: Array, v: Array | None, sinks: Array | None
    ) -> Array:
        if self.split.size(DATA) > 1:  # Any sequence may share any page, so all hold every one.
            q, k, v = jax.lax.all_gather((q, k, v), DATA, tiled=True)
        mixed, self.pages = self.kernel(config, q, k, v, sinks, self.pages, self.batch)
        return self._own(mixed)

    def _sum(self, x: Array, axes: tuple[str, ...]) -> Array:
        return jax.lax.psum(x, axes) if self.split.size(*axes) > 1 else x

    def sum_heads(self, x: Array) -> Array:
        return self._sum(x, self.split.head_axes)

    def sum_mlp(self, x: Array) -> Array:
        return self._sum(x, WIDE)

    def own_experts(self, experts: int) -> tuple[Array | int, int]:
        count = experts // self.split.size(EXPERT)
        return self._rank(EXPERT) * count, count


@functools.cache
def layer_function(
    layer: LayerConfig, kernel: PagedAttention, split: Split, pool: PartitionSpec
) -> jax.stages.Wrapped:
    """Traced once, however many programs it is part of. `pool` says how the pages are sharded."""
    local = split.local(layer)

    def run_layer(
        weights: Weights, x: Activations, pages: Pages, batch: RaggedBatch
    ) -> tuple[Activations, Pages]:
        tokens = PagedTokens(batch, kernel, pages, split)
        return fill(Block(local), weights)(local, x, tokens), tokens.pages

    if split.mesh.size == 1:
        return jax.jit(run_layer)
    specs = {path: split.spec(v.logical_axes) for path, v in weights_of(Block(layer)).items()}
    state = split.spec(("tokens",)), pool
    sharded = jax.shard_map(
        run_layer,
        mesh=split.mesh,
        in_specs=(specs, *state, PartitionSpec()),
        out_specs=state,
        check_vma=False,
    )
    return jax.jit(sharded)


@functools.cache
def layers_program(
    functions: tuple[jax.stages.Wrapped, ...],
    split: Split,
    formats: tuple[Any, ...] = (),
    options: tuple[tuple[str, Any], ...] = (),
) -> jax.stages.Wrapped:
    """`formats` are those of the layers' pages, if not the default; `options` are XLA's."""

    def run_layers(
        weights: Sequence[Weights], x: Activations, pool: Sequence[Pages], batch: RaggedBatch
    ) -> tuple[Activations, list[Pages]]:
        written = []
        for function, values, pages in zip(functions, weights, pool, strict=True):
            x, pages = function(values, x, pages, batch)
            written.append(pages)
        return x, written

    where = split.sharding("tokens"), list(formats) or split.sharding("devices")
    return jax.jit(
        run_layers, donate_argnames="pool", out_shardings=where, compiler_options=dict(options)
    )


def without_layers(config: ModelConfig) -> ModelConfig:
    return dataclasses.replace(config, layers=(), blocks=())


def ends_of(config: ModelConfig, split: Split, weights: Weights) -> Transformer:
    """The embedding and the head, over a vocabulary that is padded to divide."""
    vocab = config.vocab
    (size,) = split.shape(("vocab",), (vocab.size,))
    padded = dataclasses.replace(vocab, size=size, stored=vocab.stored or vocab.size)
    ends = dataclasses.replace(without_layers(config), vocab=padded if size > vocab.size else vocab)
    return fill(Transformer(ends), weights)


@functools.cache
def end_programs(
    ends: ModelConfig, dtype: jnp.dtype, split: Split
) -> tuple[jax.stages.Wrapped, jax.stages.Wrapped, jax.stages.Wrapped]:
    def embed(weights: Weights, batch: RaggedBatch) -> tuple[Activations, RaggedBatch]:
        """Passes the batch through, so that it reaches the device once for all the layers."""
        return ends_of(ends, split, weights).token_embedder(batch.tokens, dtype), batch

    def pick(x: Activations, rows: Int[Array, " rows"]) -> Float[Array, "rows embed"]:
        """Apart, or the head would be compiled for every pair of token and row buckets."""
        return x[rows]

    def logits(weights: Weights, picked: Array, live: Array, rows: int) -> Array:
        model = ends_of(ends, split, weights)
        return model.logits(model.decoder.decoder_norm(picked[:rows]), live)[:, : ends.vocab.size]

    everywhere = split.sharding()
    return (
        jax.jit(embed, out_shardings=(split.sharding("tokens"), everywhere)),
        jax.jit(pick, out_shardings=everywhere),
        jax.jit(logits, static_argnums=3, out_shardings=everywhere),
    )
