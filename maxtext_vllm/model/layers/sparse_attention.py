"""Attention in which each query has a list of its own keys: latent, grouped or compressed.

`attend` takes the selection of an earlier layer, and returns the output and this layer's.
"""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from maxtext_vllm.backends.xla.elementwise import normalized
from maxtext_vllm.backends.xla.heads import positioned
from maxtext_vllm.backends.xla.matmul import einsum
from maxtext_vllm.backends.xla.rope import rotate
from maxtext_vllm.model.architecture import AttentionConfig, Compressed, Latent, LayerConfig
from maxtext_vllm.model.layers.attention import Attention, LatentAttention, sigmoid_gated
from maxtext_vllm.model.layers.context import ForwardContext, Past
from maxtext_vllm.model.layers.indexers import (
    FROM_EMBED,
    BlockIndexer,
    CompressedIndexer,
    Compressor,
    LightningIndexer,
    Selection,
)
from maxtext_vllm.model.layers.linear import Dense, Matrices, kernels_of, project
from maxtext_vllm.model.layers.norm import RMSNorm
from maxtext_vllm.model.layers.parameters import declare

type Attended = tuple[Array, Selection | None]


class SparseLatentAttention(LatentAttention):
    """Always in the absorbed form, since no two queries need share a key."""

    def __init__(self, layer: LayerConfig, config: AttentionConfig, latent: Latent) -> None:
        super().__init__(layer, config, latent)
        assert config.indexer and latent.q_rank
        if not config.indexer.borrowed:
            self.indexer = LightningIndexer(layer.embed_dim, latent.q_rank, config.indexer)
        if config.output_gate:
            outputs = config.heads, latent.value_dim
            self.gate_proj = Dense((layer.embed_dim,), outputs, ("embed_attn", "q_heads", "kv"))
        if config.sinks:
            self.sinks = declare((config.heads,), ("q_heads",), float32=True)

    @property
    def matrices(self) -> tuple[Matrices, ...]:
        return *super().matrices, *[kernels_of("gate_proj")] * self.config.output_gate

    def attend(
        self, x: Array, past: Past, selection: Selection | None, context: ForwardContext
    ) -> Attended:
        config, count = self.config, context.num_tokens
        heads, low_rank_q = self._heads(x, context)
        if hasattr(self, "indexer"):
            selection = self.indexer(x, low_rank_q, past, context)
        if past.cache is None:  # Only a call of the projection takes in a trainer's LoRA.
            up = self.wkv_b(jnp.eye(self.latent.kv_rank, dtype=x.dtype)[None])[0]
        else:
            up = self.wkv_b.kernel.get_value()
        sinks = self.sinks[...] if config.sinks else None
        q, key = heads.absorbed_queries(up), heads.key[..., 0, :]
        output = heads.expanded_output(up, past.attend(q, key, None, selection, sinks))
        if config.output_gate:
            output = sigmoid_gated(output, self.gate_proj(x, count))
        return self.out(output, count, all_reduce=context.all_reduce_heads), selection


class SparseGroupedAttention(Attention):
    def __init__(self, layer: LayerConfig, config: AttentionConfig) -> None:
        super().__init__(layer, config)
        assert config.indexer
        self.indexer = BlockIndexer(layer.embed_dim, config.indexer)

    def attend(
        self, x: Array, past: Past, selection: Selection | None, context: ForwardContext
    ) -> Attended:
        q, *kv = self._project(x, context)
        heads = self._heads(q, kv, context)
        heads = positioned(self.config, self.norm_config, heads, context.positions)
        assert heads.k is not None and heads.v is not None
        tokens = jnp.concatenate([heads.k, heads.v], axis=-2).reshape(*x.shape[:-1], -1)
        selection = self.indexer(x, past, context)
        output = past.attend(heads.q, tokens, None, selection, None)
        return self._output(output, q, context), selection


class CompressedAttention(nnx.Module):
    matrices = kernels_of("wq_a", "wkv"), kernels_of("wq_b"), kernels_of("o_b_proj")

    def __init__(self, layer: LayerConfig, config: AttentionConfig, compressed: Compressed) -> None:
        self.config = config
        self.epsilon = layer.norm.epsilon
        embed, dim = layer.embed_dim, config.head_dim
        q_rank, groups, out_rank = compressed.q_rank, compressed.groups, compressed.out_rank
        self.wq_a = Dense((embed,), (q_rank,), FROM_EMBED)
        self.q_norm = RMSNorm(q_rank, layer.norm)
        self.wq_b = Dense((q_rank,), (config.heads, dim), ("q_lora", "q_heads", "kv"))
        self.wkv = Dense((embed,), (1, dim), (*FROM_EMBED, None))
        self.kv_norm = RMSNorm(dim, layer.norm)
        self.sinks = declare((config.heads,), ("q_heads",), float32=True)
        self.o_a_proj = GroupedDense(groups, config.heads // groups * dim, out_rank)
        self.o_b_proj = Dense((groups * out_rank,), (embed,), ("heads", "embed_attn"))
        if pooling := compressed.pooling:
            compressor = Compressor(embed, dim, pooling, layer.norm, config.rope)
            if config.indexer:
                compressor.indexer = CompressedIndexer(embed, q_rank, config.indexer)
            setattr(self, self._compressor_name, compressor)

    @property
    def _compressor_name(self) -> str:
        return "csa_compressor" if self.config.indexer else "hca_compressor"

    def attend(
        self, x: Array, past: Past, selection: Selection | None, context: ForwardContext
    ) -> Attended:
        rope, positions, count = self.config.rope, context.positions, context.num_tokens
        low_rank_q, kv = (y.astype(x.dtype) for y in project(x, (self.wq_a, self.wkv), count))
        low_rank_q = self.q_norm(low_rank_q)
        q = normalized(self.wq_b(low_rank_q, count), self.epsilon).astype(x.dtype)
        tokens = rotate(self.kv_norm(kv), positions, rope)[..., 0, :]
        entries = None
        if compressor := getattr(self, self._compressor_name, None):
            entries = compressor.entries("entry inputs", x, past, context)
            if self.config.indexer:
                selection = compressor.indexer(x, low_rank_q, past, context)
        output = past.attend(
            rotate(q, positions, rope), tokens, entries, selection, self.sinks[...]
        )
        # The values are the keys, and so have turned with their positions.
        output = self.o_a_proj(rotate(output, -positions, rope))
        return self.o_b_proj(output, count, all_reduce=context.all_reduce_heads), selection


class GroupedDense(nnx.Module):
    """Projects each group of heads by a matrix of its own."""

    def __init__(self, groups: int, inputs: int, outputs: int) -> None:
        self.kernel = declare((groups, inputs, outputs), ("heads", "embed_attn", None))

    def __call__(self, x: Array) -> Array:
        kernel, tokens = self.kernel[...], x.shape[:-2]
        # With the groups anywhere but first in the result, a CPU has no product in 16 bits.
        y = einsum("...gi,gio->g...o", x.reshape(*tokens, len(kernel), -1), kernel)
        return jnp.moveaxis(y, 0, -2).reshape(*tokens, -1).astype(x.dtype)


def sparse_mixer(layer: LayerConfig, config: AttentionConfig) -> nnx.Module:
    if config.compressed:
        return CompressedAttention(layer, config, config.compressed)
    if config.latent:
        return SparseLatentAttention(layer, config, config.latent)
    return SparseGroupedAttention(layer, config)
