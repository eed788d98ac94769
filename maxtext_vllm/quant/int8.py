"""Symmetric 8-bit integers with float32 scales, for weights and for the cache."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """Stands for `values * scales`. The scales have size 1 on the axes that a product sums over."""

    values: Array
    scales: Array

    @classmethod
    def of(cls, x: Array, axes: tuple[int, ...]) -> "Quantized":
        """A NaN or an infinity survives, in its scale."""
        x = x.astype(jnp.float32)
        scales = jnp.abs(x).max(axes, keepdims=True) / 127
        scales = jnp.where(jnp.isfinite(x).all(axes, keepdims=True), scales, jnp.nan)
        return cls(jnp.round(x / jnp.where(scales > 0, scales, 1)).astype(jnp.int8), scales)

    @property
    def T(self) -> "Quantized":
        return Quantized(self.values.T, self.scales.T)

    def __getitem__(self, rows: Array) -> Array:
        return self.values[rows] * self.scales[rows]
