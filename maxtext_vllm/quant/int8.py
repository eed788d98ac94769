"""Symmetric 8-bit integers with float32 scales, for weights and for the KV cache."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from maxtext_vllm.quant.base import LinearMethod, Products, split_columns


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


@dataclasses.dataclass(frozen=True)
class Int8LinearMethod(LinearMethod):
    """Each output has a scale."""

    products: Products
    quantized = True

    def input_dtype(self, source: jnp.dtype, dtype: jnp.dtype) -> jnp.dtype:
        return jnp.dtype(jnp.float32)

    def prepare(self, matrix: Array, depth_shards: int) -> Quantized:
        weight = Quantized.of(matrix, (-2,))
        return Quantized(weight.values, jnp.repeat(weight.scales, depth_shards, axis=-2))

    def matmul(
        self,
        x: Array,
        arrays: Quantized,
        widths: Sequence[int],
        num_tokens: Array | None,
        in_float32: bool,
    ) -> Sequence[Array]:
        # Before it is scaled, a product can overflow float16.
        y = self.products.matmul(x, arrays.values, in_float32=True)
        return split_columns(y * arrays.scales, widths)

    def grouped_matmul(
        self, x: Array, arrays: Quantized, widths: Sequence[int], group_sizes: Array
    ) -> Sequence[Array]:
        groups = (jnp.arange(len(x))[:, None] >= jnp.cumsum(group_sizes)[:-1]).sum(axis=1)
        y = self.products.grouped_matmul(x, arrays.values, group_sizes)
        return split_columns(y * arrays.scales[groups, 0], widths)

    def prepare_table(self, table: Array) -> Quantized:
        return Quantized.of(table, (1,))

    def lookup(self, arrays: Quantized, token_ids: Array) -> Array:
        return arrays.values[token_ids] * arrays.scales[token_ids]
