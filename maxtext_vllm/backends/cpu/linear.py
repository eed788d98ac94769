"""Matrices packed for the CPU kernel, in floats or in codes."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from maxtext_vllm.backends.cpu import matmul
from maxtext_vllm.backends.cpu.matmul import Packed
from maxtext_vllm.model.architecture import Code
from maxtext_vllm.quant.base import (
    Arrays,
    FloatLinearMethod,
    LinearMethod,
    PreparingMethod,
    put_part,
)
from maxtext_vllm.quant.coded import CodedMatrix

type PackedParts = tuple[Packed, ...]


class PackedProducts(LinearMethod):
    def fuse(
        self, fused: Arrays | None, part: PackedParts, index: int, widths: tuple[int, ...]
    ) -> Arrays:
        """Keeps the parts until the last has come. The kernel takes several in one loop."""
        parts = put_part(fused, part[0], index, len(widths))
        return parts if any(each is None for each in parts) else matmul.joined(parts)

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

    def silu_gated(self, x: Array, arrays: PackedParts, num_tokens: Array | None) -> Array:
        rows = jnp.asarray(len(x) if num_tokens is None else num_tokens)
        return matmul.matmul(x, arrays, rows.reshape(1), gated=True)[0]

    def grouped_matmul(
        self, x: Array, arrays: PackedParts, widths: Sequence[int], group_sizes: Array
    ) -> Sequence[Array]:
        return matmul.matmul(x, arrays, group_sizes)


@dataclasses.dataclass(frozen=True)
class PackedLinearMethod(PackedProducts, FloatLinearMethod):
    quantized: bool = False
    rounds_input: bool = False

    def input_dtype(self, source: jnp.dtype, dtype: jnp.dtype) -> jnp.dtype:
        if self.quantized:
            return jnp.dtype(jnp.float32)
        # The kernel widens 16 bits exactly as it reads, so float32 arithmetic needs no more.
        exact = source == jnp.bfloat16 or (source == jnp.float16 and dtype == jnp.float32)
        return source if exact else dtype

    def prepare(self, matrix: Array, depth_shards: int) -> PackedParts:
        matrices = _with_groups(matrix)
        if not self.quantized:
            return (matmul.pack(matrices),)
        if not self.rounds_input or matrices.shape[1] % (2 * matmul.INPUT_BLOCK):
            return (matmul.pack_coded(CodedMatrix.rounded(matrices, "int8")),)
        # Its sums are scaled by block in any case, so finer scales cost little.
        coded = CodedMatrix.rounded(matrices, "int8", matmul.INPUT_BLOCK)
        return (matmul.pack_coded(coded, rounds_input=True),)

    def matmul(
        self,
        x: Array,
        arrays: PackedParts,
        widths: Sequence[int],
        num_tokens: Array | None,
        in_float32: bool,
    ) -> Sequence[Array]:
        if not arrays[0].rounds_input:
            return super().matmul(x, arrays, widths, num_tokens, in_float32)
        # Rounding the head's input adds two thirds as much error as rounding in all the layers.
        # So it goes in as two rows, its rounding and the rest, which read the weights once.
        rows = None if num_tokens is None else 2 * num_tokens
        products = super().matmul(_two_terms(x), arrays, widths, rows, in_float32)
        return [each[0::2] + each[1::2] for each in products]

    def prepare_table(self, table: Array) -> PackedParts:
        return self.prepare(table.T, depth_shards=1)

    def lookup(self, arrays: PackedParts, token_ids: Array) -> Array:
        return matmul.columns(arrays[0], token_ids)

    def table_as_head(self, arrays: PackedParts) -> PackedParts:
        return arrays


@dataclasses.dataclass(frozen=True)
class PackedShortsMethod(PackedLinearMethod):
    """For products that wait on arithmetic. A shallow one would gain nothing, and stays exact."""

    def prepare(self, matrix: Array, depth_shards: int) -> PackedParts:
        if matrix.shape[-2] < 4 * matmul.SHORT_BLOCK:
            return super().prepare(matrix, depth_shards)
        return (matmul.pack_shorts(_with_groups(matrix)),)


@dataclasses.dataclass(frozen=True)
class PackedScaledMethod(PackedProducts, PreparingMethod[CodedMatrix]):
    code: Code
    rounds_input: bool = False

    def prepare(self, matrix: CodedMatrix, depth_shards: int) -> PackedParts:
        return (matmul.pack_coded(jax.tree.map(_with_groups, matrix), self.rounds_input),)


def _two_terms(x: Array) -> Array:
    """Returns each row as one that the kernel's rounding keeps, and then what that leaves out."""
    blocks = x.astype(jnp.float32).reshape(len(x), -1, matmul.INPUT_BLOCK)
    step = jnp.abs(blocks).max(axis=-1, keepdims=True) / 127
    rounded = jnp.round(blocks / jnp.where(step > 0, step, 1)) * step
    return jnp.stack([rounded, blocks - rounded], axis=1).reshape(2 * len(x), -1)


def _with_groups(matrix: Array) -> Array:
    return matrix.reshape(-1, *matrix.shape[-2:])
