"""The compiled stages of a step: embed, one layer, pick rows, logits.

Layers are neither scanned nor unrolled. One layer is compiled, and called once for each set of
weights. A scan copies every layer's weights out of their stack, and unrolling makes compile time
grow with depth; docs/architecture.md has the measurements.
"""

import dataclasses
import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from maxtext_vllm.architecture import AttentionConfig, LayerConfig, ModelConfig
from maxtext_vllm.kernels.paged import PagedAttention, Pages, RaggedBatch
from maxtext_vllm.layers.block import Block
from maxtext_vllm.layers.parameters import fill
from maxtext_vllm.runtime.layout import Served
from maxtext_vllm.transformer import Transformer

type Weights = Mapping[str, Served]


@dataclasses.dataclass
class PagedTokens:
    """The `Tokens` of the paged step. After a layer has attended, `pages` is its new cache."""

    batch: RaggedBatch
    kernel: PagedAttention
    pages: Pages

    @property
    def positions(self) -> Array:
        return self.batch.positions

    @property
    def live(self) -> Array:
        return self.batch.starts[-1]

    def attend(
        self, config: AttentionConfig, q: Array, k: Array, v: Array | None, sinks: Array | None
    ) -> Array:
        mixed, self.pages = self.kernel(config, q, k, v, sinks, self.pages, self.batch)
        return mixed


@functools.cache
def layer_program(layer: LayerConfig, kernel: PagedAttention) -> jax.stages.Wrapped:
    def run_layer(
        weights: Weights, x: Float[Array, "tokens embed"], pages: Pages, batch: RaggedBatch
    ) -> tuple[Float[Array, "tokens embed"], Pages]:
        tokens = PagedTokens(batch, kernel, pages)
        return fill(Block(layer), weights)(layer, x, tokens), tokens.pages

    return jax.jit(run_layer, donate_argnames="pages")


def without_layers(config: ModelConfig) -> ModelConfig:
    return dataclasses.replace(config, layers=(), blocks=())


@functools.cache
def end_programs(
    ends: ModelConfig, dtype: jnp.dtype
) -> tuple[jax.stages.Wrapped, jax.stages.Wrapped]:
    def embed(weights: Weights, batch: RaggedBatch) -> tuple[Array, RaggedBatch]:
        """Passes the batch through, so that it reaches the device once for all the layers."""
        return fill(Transformer(ends), weights).token_embedder(batch.tokens, dtype), batch

    def logits(weights: Weights, picked: Array, live: Array, rows: int) -> Array:
        model = fill(Transformer(ends), weights)
        return model.logits(model.decoder.decoder_norm(picked[:rows]), live)

    return jax.jit(embed), jax.jit(logits, static_argnums=3)


@jax.jit
def pick(x: Float[Array, "tokens embed"], rows: Int[Array, " rows"]) -> Float[Array, "rows embed"]:
    """A stage of its own, or the head would be compiled for every pair of token and row buckets."""
    return x[rows]
