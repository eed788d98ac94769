"""The layer of MaxText's `qwen3-custom`: one narrow branch, through attention and then experts."""

from jaxtyping import Array

from maxtext_vllm.model.architecture import LayerConfig
from maxtext_vllm.model.blocks.block import Block
from maxtext_vllm.model.layers.context import ForwardContext
from maxtext_vllm.model.layers.linear import Dense, Matrices, kernels_of
from maxtext_vllm.model.layers.norm import RMSNorm


class NarrowBlock(Block):
    """As in MaxText, it has the usual norm before the MLP, and never applies it."""

    def __init__(self, layer: LayerConfig) -> None:
        super().__init__(layer)
        self.latent_norm = RMSNorm(layer.narrow_width, layer.norm)
        self.widens = layer.narrow_width != layer.embed_dim
        if self.widens:
            self.layer_up_projection = Dense(
                (layer.narrow_width,), (layer.embed_dim,), (None, "embed")
            )

    @property
    def matrices(self) -> list[Matrices]:
        return [kernels_of("layer_up_projection")] if self.widens else []

    def _after_mixer(
        self, layer: LayerConfig, residual: Array, mixed: Array, context: ForwardContext
    ) -> tuple[Array, Array]:
        return residual, self.latent_norm(mixed)

    def _feed_forward(
        self, layer: LayerConfig, residual: Array, x: Array, context: ForwardContext
    ) -> Array:
        y = super()._feed_forward(layer, residual, x, context)
        return self.layer_up_projection(y, context.num_tokens) if self.widens else y
