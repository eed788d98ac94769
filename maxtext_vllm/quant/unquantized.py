"""Matrices in the activations' own dtype."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array

from maxtext_vllm.quant.base import FloatLinearMethod, Products, split_columns


@dataclasses.dataclass(frozen=True)
class UnquantizedLinearMethod(FloatLinearMethod):
    products: Products

    def input_dtype(self, source: jnp.dtype, dtype: jnp.dtype) -> jnp.dtype:
        return dtype

    def prepare(self, matrix: Array, depth_shards: int) -> Array:
        return matrix

    def matmul(
        self,
        x: Array,
        arrays: Array,
        widths: Sequence[int],
        num_tokens: Array | None,
        in_float32: bool,
    ) -> Sequence[Array]:
        return split_columns(self.products.matmul(x, arrays, in_float32=in_float32), widths)

    def grouped_matmul(
        self, x: Array, arrays: Array, widths: Sequence[int], group_sizes: Array
    ) -> Sequence[Array]:
        return split_columns(self.products.grouped_matmul(x, arrays, group_sizes), widths)

    def prepare_table(self, table: Array) -> Array:
        return table

    def lookup(self, arrays: Array, token_ids: Array) -> Array:
        return arrays[token_ids]
