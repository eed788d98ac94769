"""A tower's last step: each square of patches becomes one of the decoder's embeddings."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from maxtext_vllm.backends.xla.elementwise import activated, normalized
from maxtext_vllm.model.layers.linear import Dense, Matrices, kernels_of
from maxtext_vllm.model.layers.norm import LayerNorm, RMSNorm
from maxtext_vllm.model.layers.parameters import declare
from maxtext_vllm.model.vision.architecture import TowerConfig

type Squares = Float[Array, "tokens members embed"]
type Embeddings = Float[Array, "tokens decoder_embed"]


class Projector(nnx.Module):
    """Norms a square's patches and joins them end to end, for an MLP of any depth.

    With `norms_joined`, as for Qwen3-VL's deepstack, they are joined before the norm.
    """

    def __init__(self, config: TowerConfig, *, norms_joined: bool = False) -> None:
        self.config = config
        self.norms_joined = norms_joined
        joined = config.layer.embed_dim * config.merge**2
        self.norm = LayerNorm(
            joined if norms_joined else config.layer.embed_dim, config.output_norm
        )
        widths = joined, *config.projector_widths, config.media.embed_dim
        self.names = (*(f"hidden_{i}" for i in range(len(widths) - 2)), "projection")
        for name, inputs, outputs in zip(self.names, widths, widths[1:], strict=False):
            bias = config.kind == "qwen3_vl"
            setattr(self, name, Dense((inputs,), (outputs,), (None, None), bias=bias))

    @property
    def matrices(self) -> list[Matrices]:
        return [kernels_of(name) for name in self.names]

    def __call__(self, squares: Squares, count: Array) -> Embeddings:
        """Projects the first `count` squares. The rest are padding."""
        joined = len(squares), -1
        x = self.norm(squares.reshape(joined) if self.norms_joined else squares).reshape(joined)
        for name in self.names[:-1]:
            x = activated(self.config.projector_activation, getattr(self, name)(x, count))
            x = x.astype(squares.dtype)
        return getattr(self, self.names[-1])(x, count)


class Gemma3Projector(nnx.Module):
    matrices = (kernels_of("projection"),)

    def __init__(self, config: TowerConfig) -> None:
        width = config.layer.embed_dim
        self.norm = LayerNorm(width, config.layer.norm)
        self.pooled_norm = RMSNorm(width, config.output_norm)
        self.projection = Dense((width,), (config.media.embed_dim,), (None, None))

    def __call__(self, squares: Squares, count: Array) -> Embeddings:
        return self.projection(self.pooled_norm(self.norm(squares).mean(axis=1)), count)


class Gemma4Projector(nnx.Module):
    matrices = (kernels_of("projection"),)

    def __init__(self, config: TowerConfig) -> None:
        self.config = config
        width = config.layer.embed_dim
        if config.standardize:
            self.std_bias = declare((width,), (None,), float32=True)
            self.std_scale = declare((width,), (None,), float32=True)
        self.projection = Dense((width,), (config.media.embed_dim,), (None, None))

    def __call__(self, squares: Squares, count: Array) -> Embeddings:
        x = squares.astype(jnp.float32).mean(axis=1) * squares.shape[-1] ** 0.5
        if self.config.standardize:
            x = (x - self.std_bias[...]) * self.std_scale[...]
        x = normalized(x, self.config.output_norm.epsilon).astype(squares.dtype)
        return self.projection(x, count)
