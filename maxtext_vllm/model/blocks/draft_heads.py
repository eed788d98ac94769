"""The layer of a draft head, which reads its target's hidden states beside the embeddings."""

import jax.numpy as jnp
from jaxtyping import Array

from maxtext_vllm.model.architecture import LayerConfig
from maxtext_vllm.model.blocks.block import Block, Carry
from maxtext_vllm.model.layers.context import ForwardContext
from maxtext_vllm.model.layers.linear import Dense, kernels_of
from maxtext_vllm.model.layers.norm import RMSNorm


class Eagle3Block(Block):
    """Attention reads the embeddings and the features, and the features are the residual stream."""

    def __init__(self, layer: LayerConfig) -> None:
        super().__init__(layer)
        self.features_norm = RMSNorm(layer.embed_dim, layer.norm)

    def _enter(
        self, layer: LayerConfig, carry: Carry, context: ForwardContext
    ) -> tuple[Array, Array]:
        x, features = carry.total(), carry.layer_input
        assert layer.draft_head and features is not None
        normed = self.features_norm(features)
        joined = jnp.concatenate([self._norm(layer.names.attention_norm, x), normed], axis=-1)
        return normed if layer.draft_head.normed_residual else features, joined


class MtpBlock(Block):
    """The embeddings and the features are merged into one input of an ordinary layer."""

    matrices = (kernels_of("merge"),)

    def __init__(self, layer: LayerConfig) -> None:
        super().__init__(layer)
        self.features_norm = RMSNorm(layer.embed_dim, layer.norm)
        self.embedding_norm = RMSNorm(layer.embed_dim, layer.norm)
        self.merge = Dense((2 * layer.embed_dim,), (layer.embed_dim,), (None, "embed"))

    def _enter(
        self, layer: LayerConfig, carry: Carry, context: ForwardContext
    ) -> tuple[Array, Array]:
        x, features = carry.total(), carry.layer_input
        assert features is not None
        joined = jnp.concatenate([self.embedding_norm(x), self.features_norm(features)], axis=-1)
        return super()._enter(layer, Carry(self.merge(joined, context.num_tokens)), context)
