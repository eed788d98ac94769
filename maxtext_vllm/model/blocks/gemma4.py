"""Gemma 4's layer, which may have normed experts, an embedding of its own and an output scale."""

import jax.numpy as jnp
from jaxtyping import Array

from maxtext_vllm.backends.xla.elementwise import gated
from maxtext_vllm.model.architecture import LayerConfig, MoeConfig
from maxtext_vllm.model.blocks.block import Block, Carry
from maxtext_vllm.model.layers.context import ForwardContext
from maxtext_vllm.model.layers.linear import Dense, Matrices, kernels_of
from maxtext_vllm.model.layers.norm import RMSNorm
from maxtext_vllm.model.layers.parameters import declare


def has_gemma4_parts(layer: LayerConfig) -> bool:
    return bool(layer.input_width or layer.names.output_scale or _has_normed_experts(layer))


def _has_normed_experts(layer: LayerConfig) -> bool:
    return isinstance(layer.mlp, MoeConfig) and layer.mlp.sharing == "normed"


class Gemma4Block(Block):
    def __init__(self, layer: LayerConfig) -> None:
        super().__init__(layer)
        if layer.names.output_scale:
            setattr(self, layer.names.output_scale, declare((1,), (None,)))
        if layer.input_width:
            embed = (layer.embed_dim,)
            width = (layer.input_width,)
            self.per_layer_input_gate = Dense(embed, width, ("embed", None))
            self.per_layer_projection = Dense(width, embed, (None, "embed"))
            self.post_per_layer_input_norm = RMSNorm(layer.embed_dim, layer.norm)

    @property
    def matrices(self) -> list[Matrices]:
        names = "per_layer_input_gate", "per_layer_projection"
        return [kernels_of(name) for name in names if hasattr(self, name)]

    def _feed_forward(
        self, layer: LayerConfig, residual: Array, x: Array, context: ForwardContext
    ) -> Array:
        if not _has_normed_experts(layer):
            return super()._feed_forward(layer, residual, x, context)
        return getattr(self, layer.names.mlp)(x, context, residual=residual)

    def _leave(self, layer: LayerConfig, carry: Carry, context: ForwardContext) -> Carry:
        x = carry.total()
        if layer.input_width:
            x += self._from_layer_input(layer, Carry(x, carry.layer_input), context)
        if name := layer.names.output_scale:
            x = (x * getattr(self, name)[...].astype(jnp.float32)).astype(x.dtype)
        return Carry(x)

    def _from_layer_input(self, layer: LayerConfig, carry: Carry, context: ForwardContext) -> Array:
        x, layer_input = carry.hidden, carry.layer_input
        assert layer_input is not None
        mlp = layer.mlp.expert if isinstance(layer.mlp, MoeConfig) else layer.mlp
        gate = self.per_layer_input_gate(x, context.num_tokens)
        hidden = gated(mlp.activation, gate, layer_input).astype(x.dtype)
        return self.post_per_layer_input_norm(self.per_layer_projection(hidden, context.num_tokens))
