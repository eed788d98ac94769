"""Matrices that are rounded to 8-bit integers as they are loaded."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array

from maxtext_vllm.quant.base import FloatLinearMethod, Products, group_of_rows, split_columns
from maxtext_vllm.quant.eight_bit import Quantized


@dataclasses.dataclass(frozen=True)
class Int8LinearMethod(FloatLinearMethod):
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
        groups = group_of_rows(len(x), group_sizes)
        y = self.products.grouped_matmul(x, arrays.values, group_sizes)
        return split_columns(y * arrays.scales[groups, 0], widths)

    def prepare_table(self, table: Array) -> Quantized:
        return Quantized.of(table, (1,))

    def lookup(self, arrays: Quantized, token_ids: Array) -> Array:
        return arrays.values[token_ids] * arrays.scales[token_ids]
