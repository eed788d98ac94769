"""Matrices of 8-bit or 4-bit codes with scales, which a back end decodes as it multiplies."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from maxtext_vllm.errors import ConfigError
from maxtext_vllm.model.architecture import Code
from maxtext_vllm.quant import eight_bit
from maxtext_vllm.quant.base import PreparingMethod, split_columns
from maxtext_vllm.quant.coded import CodedMatrix, Layout, bits_of


def numbers(code: Code, codes: Array) -> Array:
    """Returns the codes' values in float32, using only operations that a kernel has too."""
    bits = codes.astype(jnp.int32)
    if code == "int8":
        return bits.astype(jnp.float32)
    if code == "int4":
        return ((bits ^ 8) - 8).astype(jnp.float32)
    # With a longer exponent, either is the start of a float16 that is smaller by a power of 2.
    if code == "fp8":
        halves, factor = (bits & 0x80) << 8 | (bits & 0x7F) << 7, 2**8
    else:
        halves, factor = (bits & 8) << 12 | (bits & 7) << 9, 2**14
    small = jax.lax.bitcast_convert_type(halves.astype(jnp.uint16), jnp.float16)
    return small.astype(jnp.float32) * factor


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScaledMatrix:
    """A `CodedMatrix` with whole groups. Within a shard, 4-bit codes go two to a byte.

    The low half of the bytes holds the first half of the rows, so each meets a slice of the input.
    With an `input_block`, the input is rounded to 8 bits too, as `Layout` describes.
    """

    code: Code = dataclasses.field(metadata={"static": True})
    codes: Array
    scales: Array
    zeros: Array | None = None
    row_groups: Array | None = None
    input_block: int = dataclasses.field(default=0, metadata={"static": True})

    @classmethod
    def of(cls, matrix: CodedMatrix, depth_shards: int = 1, input_block: int = 0) -> "ScaledMatrix":
        codes = matrix.codes
        if bits_of(matrix.code) == 4:
            *experts, depth, width = codes.shape
            if depth % (2 * depth_shards):
                raise ConfigError(
                    f"A 4-bit matrix of {depth} rows cannot be split over {depth_shards} devices "
                    "in whole bytes. Use less tensor parallelism."
                )
            halves = codes.reshape(*experts, depth_shards, 2, -1, width)
            codes = (halves[..., 0, :, :] | halves[..., 1, :, :] << 4).reshape(*experts, -1, width)
        return cls(matrix.code, codes, matrix.scales, matrix.zeros, matrix.row_groups, input_block)

    @property
    def shape(self) -> tuple[int, ...]:
        *experts, rows, width = self.codes.shape
        return *experts, rows * 8 // bits_of(self.code), width

    @property
    def has_column_scales(self) -> bool:
        """Returns whether each column has one scale and no zero point, to apply after a product."""
        return self.scales.shape[-2] == 1 and self.zeros is None

    @property
    def layout(self) -> Layout:
        group = self.shape[-2] // self.scales.shape[-2]
        extras = self.zeros is not None, self.row_groups is not None
        return Layout(self.code, group, self.scales.dtype, *extras, self.input_block)

    def as_rounded(self, x: Float[Array, "rows depth"]) -> Float[Array, "rows depth"]:
        """Returns the float32 numbers that an input is rounded to."""
        block = math.gcd(self.input_block, x.shape[1])
        codes, scales = eight_bit.rounded_input(x, self.code, block)
        return eight_bit.numbers(codes) * jnp.repeat(scales, block, axis=1)

    def __getitem__(self, experts: Array | None) -> "ScaledMatrix":
        chosen: ScaledMatrix = jax.tree.map(lambda array: array[experts], self)
        return chosen

    def numbers(self) -> Array:
        codes = self.codes
        if bits_of(self.code) == 4:
            codes = jnp.concatenate([codes & 15, codes >> 4], axis=-2)
        return numbers(self.code, codes)

    def astype(self, dtype: jnp.dtype) -> Array:
        """Returns the decoded matrix. It must be a single shard."""
        values = self.numbers()

        def by_row(array: Array) -> Array:
            if self.row_groups is None:
                return jnp.repeat(array, values.shape[-2] // array.shape[-2], axis=-2)
            return jnp.take_along_axis(array, self.row_groups, axis=-2)

        if self.zeros is not None:
            values -= by_row(self.zeros)
        return (values * by_row(self.scales.astype(jnp.float32))).astype(dtype)


class ScaledProducts(Hashable, Protocol):
    """A back end's products with a `ScaledMatrix`. They follow the rules of `Products`."""

    def scaled_matmul(
        self, x: Float[Array, "rows depth"], matrix: ScaledMatrix, *, in_float32: bool = False
    ) -> Float[Array, "rows width"]: ...

    def scaled_grouped_matmul(
        self,
        x: Float[Array, "rows depth"],
        matrices: ScaledMatrix,
        group_sizes: Int[Array, " groups"],
    ) -> Float[Array, "rows width"]: ...


@dataclasses.dataclass(frozen=True)
class ScaledLinearMethod(PreparingMethod[CodedMatrix]):
    products: ScaledProducts
    code: Code
    input_block: int = 0
    form: type[ScaledMatrix] = ScaledMatrix

    def prepare(self, matrix: CodedMatrix, depth_shards: int) -> ScaledMatrix:
        return self.form.of(matrix, depth_shards, self.input_block)

    def matmul(
        self,
        x: Array,
        arrays: ScaledMatrix,
        widths: Sequence[int],
        num_tokens: Array | None,
        in_float32: bool,
    ) -> Sequence[Array]:
        return split_columns(self.products.scaled_matmul(x, arrays, in_float32=in_float32), widths)

    def grouped_matmul(
        self, x: Array, arrays: ScaledMatrix, widths: Sequence[int], group_sizes: Array
    ) -> Sequence[Array]:
        return split_columns(self.products.scaled_grouped_matmul(x, arrays, group_sizes), widths)
