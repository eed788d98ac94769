"""A tower's first step: patches become embeddings, with their positions added."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from maxtext_vllm.model.layers.linear import Dense, Matrices, kernels_of
from maxtext_vllm.model.layers.norm import LayerNorm
from maxtext_vllm.model.layers.parameters import declare
from maxtext_vllm.model.vision.architecture import TowerConfig


class Patches(NamedTuple):
    """`places` has each patch's row and column, and `sizes` its frame's height and width."""

    pixels: Float[Array, "patches values"]
    places: Int[Array, "patches 2"]
    sizes: Int[Array, "patches 2"]


class Entry(nnx.Module):
    """SigLIP's, with a learned embedding for each place in a tile. The others vary it."""

    has_bias = True

    def __init__(self, config: TowerConfig) -> None:
        self.config = config
        shape = config.patch_shape
        axes = (None,) * (len(shape) + 1)
        self.projection = Dense(shape, (config.layer.embed_dim,), axes, bias=self.has_bias)
        table = *self._table_shape, config.layer.embed_dim
        self.positions = declare(table, (None,) * len(table))

    @property
    def _table_shape(self) -> tuple[int, ...]:
        return (self.config.tile_patches or self.config.side**2,)

    @property
    def matrices(self) -> tuple[Matrices, ...]:
        return (kernels_of("projection", input_axes=len(self.config.patch_shape)),)

    def __call__(self, patches: Patches, count: Array) -> Float[Array, "patches embed"]:
        """Embeds the first `count` patches. The rest are padding."""
        pixels = patches.pixels.reshape(-1, *self.config.patch_shape)
        x = self.projection(pixels, count, in_float32=True) + self._learned(patches)
        return x.astype(pixels.dtype)

    def _learned(self, patches: Patches) -> Array:
        rows, columns = patches.places.T
        return self.positions[...][rows * self.config.side + columns]

    def rope_places(self, patches: Patches) -> Int[Array, "patches 2"] | None:
        """Returns each patch's positions along RoPE's two axes, if the layers have RoPE."""
        return None


class QwenEntry(Entry):
    """Stretches one square of learned positions over a frame of any shape, corner to corner."""

    def _learned(self, patches: Patches) -> Array:
        side = self.config.side
        table = self.positions[...].reshape(side, side, -1)
        exact = patches.places * (side - 1) / jnp.maximum(patches.sizes - 1, 1)
        below = jnp.floor(exact).astype(jnp.int32)
        (top, left), (bottom, right) = below.T, jnp.minimum(below + 1, side - 1).T
        down, across = (exact - below).T[..., None]
        upper = table[top, left] * (1 - across) + table[top, right] * across
        lower = table[bottom, left] * (1 - across) + table[bottom, right] * across
        return upper * (1 - down) + lower * down

    def rope_places(self, patches: Patches) -> Array:
        return patches.places


class Gemma4Entry(Entry):
    """Has an embedding for each column and for each row. Its pixels come between 0 and 1."""

    has_bias = False

    @property
    def _table_shape(self) -> tuple[int, ...]:
        return self.config.side, 2

    def __call__(self, patches: Patches, count: Array) -> Array:
        return super().__call__(patches._replace(pixels=2 * (patches.pixels - 0.5)), count)

    def _learned(self, patches: Patches) -> Array:
        rows, columns = patches.places.T
        return self.positions[...][columns, 0] + self.positions[...][rows, 1]

    def rope_places(self, patches: Patches) -> Array:
        return patches.places[:, ::-1]


class Llama4Entry(Entry):
    """Has a class token, which RoPE does not turn, and a norm."""

    has_bias = False

    def __init__(self, config: TowerConfig) -> None:
        super().__init__(config)
        self.class_embedding = declare((config.layer.embed_dim,), (None,))
        self.norm = LayerNorm(config.layer.embed_dim, config.layer.norm)

    def __call__(self, patches: Patches, count: Array) -> Array:
        return self.norm(super().__call__(patches, count))

    def _is_class(self, patches: Patches) -> Array:
        return patches.places[:, :1] == self.config.side

    def _learned(self, patches: Patches) -> Array:
        own = jnp.where(self._is_class(patches), self.class_embedding[...], 0)
        return super()._learned(patches) + own

    def rope_places(self, patches: Patches) -> Array:
        return jnp.where(self._is_class(patches), 0, patches.places[:, ::-1] + 1)
