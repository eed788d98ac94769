"""Granite's layer, which scales each branch before it joins the residual stream."""

import jax.numpy as jnp
from jaxtyping import Array

from maxtext_vllm.model.architecture import LayerConfig
from maxtext_vllm.model.blocks.block import Block


class ScaledBlock(Block):
    def _end_branch(self, layer: LayerConfig, norm: str | None, output: Array) -> Array:
        output = super()._end_branch(layer, norm, output)
        return (output.astype(jnp.float32) * layer.branch_scale).astype(output.dtype)
