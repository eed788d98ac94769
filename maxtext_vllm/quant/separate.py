"""Matrices that take the same input and cannot be fused, each with a method of its own.

A checkpoint may quantize them differently, or leave one out, or give each its own order of rows.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from maxtext_vllm.quant.base import Arrays, LinearMethod, group_of_rows, put_part


class Part(NamedTuple):
    """One matrix's arrays. With an `order`, its row i is for column `order[i]` of the input."""

    arrays: Arrays
    order: Int[Array, "*groups depth 1"] | None = None


@dataclasses.dataclass(frozen=True)
class SeparateLinearMethod(LinearMethod):
    methods: tuple[LinearMethod, ...]

    def fuse(
        self, fused: Arrays | None, part: Arrays, index: int, widths: tuple[int, ...]
    ) -> Arrays:
        return put_part(fused, part, index, len(self.methods))

    def matmul(
        self,
        x: Array,
        arrays: Sequence[Part],
        widths: Sequence[int],
        num_tokens: Array | None,
        in_float32: bool,
    ) -> Sequence[Array]:
        products: list[Array] = []
        for method, part, width in zip(self.methods, arrays, widths, strict=True):
            rows = x if part.order is None else x[:, part.order[:, 0]]
            products += method.matmul(rows, part.arrays, [width], num_tokens, in_float32)
        return products

    def grouped_matmul(
        self, x: Array, arrays: Sequence[Part], widths: Sequence[int], group_sizes: Array
    ) -> Sequence[Array]:
        groups = group_of_rows(len(x), group_sizes)
        products: list[Array] = []
        for method, part, width in zip(self.methods, arrays, widths, strict=True):
            rows = x if part.order is None else jnp.take_along_axis(x, part.order[groups, :, 0], 1)
            products += method.grouped_matmul(rows, part.arrays, [width], group_sizes)
        return products
