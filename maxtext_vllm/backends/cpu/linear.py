"""Matrices packed for the CPU kernel, in floats or in bytes."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array

from maxtext_vllm.backends.cpu import matmul
from maxtext_vllm.backends.cpu.matmul import Packed
from maxtext_vllm.quant.base import Arrays, LinearMethod
from maxtext_vllm.quant.eight_bit import Quantized

type PackedParts = tuple[Packed, ...]


@dataclasses.dataclass(frozen=True)
class PackedLinearMethod(LinearMethod):
    quantized: bool = False

    def input_dtype(self, source: jnp.dtype, dtype: jnp.dtype) -> jnp.dtype:
        if self.quantized:
            return jnp.dtype(jnp.float32)
        # The kernel widens bfloat16 exactly as it reads, so float32 arithmetic needs no more.
        return source if source == jnp.bfloat16 else dtype

    def prepare(self, matrix: Array, depth_shards: int) -> PackedParts:
        matrices = matrix.reshape(-1, *matrix.shape[-2:])
        return (matmul.pack(Quantized.of(matrices, (1,)) if self.quantized else matrices),)

    def fuse(
        self, fused: Arrays | None, part: PackedParts, index: int, widths: tuple[int, ...]
    ) -> Arrays:
        """The kernel takes several matrices in one parallel loop, so none is copied."""
        parts = fused or (None,) * len(widths)
        return *parts[:index], *part, *parts[index + 1 :]

    def matmul(
        self,
        x: Array,
        arrays: PackedParts,
        widths: Sequence[int],
        num_tokens: Array | None,
        in_float32: bool,
    ) -> Sequence[Array]:
        rows = jnp.asarray(len(x) if num_tokens is None else num_tokens)
        return matmul.matmul(x, arrays, rows.reshape(1))

    def grouped_matmul(
        self, x: Array, arrays: PackedParts, widths: Sequence[int], group_sizes: Array
    ) -> Sequence[Array]:
        return matmul.matmul(x, arrays, group_sizes)

    def prepare_table(self, table: Array) -> PackedParts:
        return self.prepare(table.T, depth_shards=1)

    def lookup(self, arrays: PackedParts, token_ids: Array) -> Array:
        return matmul.columns(arrays[0], token_ids)

    def table_as_head(self, arrays: PackedParts) -> PackedParts:
        return arrays
