"""An output head, or a table that is one too, rounded to 8-bit integers as it is loaded."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array

from maxtext_vllm.quant.base import FloatLinearMethod, Products, split_columns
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
        raise TypeError("An output head has no experts.")

    def prepare_table(self, table: Array) -> Quantized:
        return Quantized.of(table, (1,))

    def lookup(self, arrays: Quantized, token_ids: Array) -> Array:
        return arrays.values[token_ids] * arrays.scales[token_ids]
