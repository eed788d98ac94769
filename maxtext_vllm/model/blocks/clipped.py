"""The layer of the small Gemma 4 models' towers, whose projections clip what they take and give."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from maxtext_vllm.model.architecture import LayerConfig
from maxtext_vllm.model.blocks.block import Block
from maxtext_vllm.model.layers.linear import Dense
from maxtext_vllm.model.layers.parameters import declare

BOUNDS = "input_min", "input_max", "output_min", "output_max"


class ClippedDense(Dense):
    fuses = False

    def __init__(self, like: Dense) -> None:
        super().__init__(like.inputs, like.outputs, like.kernel.logical_axes)
        for name in BOUNDS:
            setattr(self, name, declare((1,), (None,), float32=True))

    def __call__(self, x: Array, *arguments: Any, **options: Any) -> Array:
        bounds = [getattr(self, name)[...].astype(x.dtype) for name in BOUNDS]
        y = super().__call__(jnp.clip(x, *bounds[:2]), *arguments, **options)
        return jnp.clip(y, *bounds[2:])


class ClippedBlock(Block):
    def __init__(self, layer: LayerConfig) -> None:
        super().__init__(layer)
        for part in getattr(self, layer.names.attention), getattr(self, layer.names.mlp):
            for name, child in list(vars(part).items()):
                if isinstance(child, Dense):
                    setattr(part, name, ClippedDense(child))
