"""A quantized matrix on its way from a checkpoint to a `LinearMethod`, whatever its file format."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxtext_vllm.model.architecture import Code
from maxtext_vllm.quant.eight_bit import STORED, Quantized

_BYTES = np.arange(256, dtype=np.uint8)
_NUMBERS: dict[Code, np.ndarray] = {
    "int8": _BYTES.view(np.int8).astype(np.float32),
    "fp8": _BYTES.view(jnp.float8_e4m3fn).astype(np.float32),
    "int4": np.r_[0:8, -8:0].astype(np.float32),
    "fp4": _BYTES[:16].view(jnp.float4_e2m1fn).astype(np.float32),
}


def bits_of(code: Code) -> int:
    return 4 if code in ("int4", "fp4") else 8


def code_dtype(code: Code) -> np.dtype:
    return STORED["int8" if code == "int8" else "fp8"]


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a matrix is quantized. Each column has a scale for every `group` rows.

    With an `input_block` its input is rounded to 8 bits, with a scale for every so many of a
    token's numbers. Neither a group nor a block goes past the end of a shard.
    """

    code: Code
    group: int
    scale_dtype: np.dtype
    has_zeros: bool = False
    act_order: bool = False  # A group's rows are scattered.
    input_block: int = 0

    def abstract(self, shape: tuple[int, ...]) -> "CodedMatrix":
        *experts, depth, width = shape
        scaled = *experts, math.ceil(depth / self.group), width
        array = jax.ShapeDtypeStruct
        return CodedMatrix(
            self.code,
            self.group,
            codes=array(shape, code_dtype(self.code)),
            scales=array(scaled, self.scale_dtype),
            zeros=array(scaled, np.int8) if self.has_zeros else None,
            row_groups=array((*experts, depth, 1), np.int32) if self.act_order else None,
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CodedMatrix:
    """Stands for `(number(codes) - zeros) * scales`. Its arrays are NumPy's or JAX's.

    `codes` is `[*experts, depth, width]`, a byte each. Integers are in two's complement of their
    own bits. `scales` and `zeros` have a row for each group, of which the last may be short.
    """

    code: Code = dataclasses.field(metadata={"static": True})
    group: int = dataclasses.field(metadata={"static": True})
    codes: Any
    scales: Any
    zeros: Any = None
    row_groups: Any = None  # `[*experts, depth, 1]`, where rows are not in their groups' order.

    @classmethod
    def rounded(cls, matrix: jax.Array, code: Code, group: int = 0) -> "CodedMatrix":
        """Rounds floats to 8 bits, with a scale for each column, or each `group` of its rows."""
        *experts, depth, width = matrix.shape
        groups = matrix.reshape(*experts, -1, group or depth, width)
        rounded = Quantized.of(groups, (-2,), "fp8" if code == "fp8" else "int8")
        return cls(
            code, group or depth, rounded.values.reshape(matrix.shape), rounded.scales[..., 0, :]
        )

    @property
    def size(self) -> int:
        return int(self.codes.size)

    def with_columns(self, change: Callable[..., Any], *others: "CodedMatrix") -> "CodedMatrix":
        """Applies `change` to each array that has the matrix's columns.

        `change` also gets the matching array from each of `others`.
        """
        parts = [dataclasses.replace(each, row_groups=None) for each in (self, *others)]
        changed: CodedMatrix = jax.tree.map(change, *parts)
        return dataclasses.replace(changed, row_groups=self.row_groups)

    def decode(self, dtype: Any = np.float32) -> np.ndarray:
        """Returns the matrix's numbers, decoded on the host one expert at a time."""
        result = np.empty(self.codes.shape, dtype)
        in_order = np.arange(result.shape[-2]) // self.group
        for expert in np.ndindex(result.shape[:-2]):
            groups = in_order if self.row_groups is None else self.row_groups[expert][:, 0]
            numbers = _NUMBERS[self.code][self.codes[expert].view(np.uint8)]
            if self.zeros is not None:
                numbers -= self.zeros[expert][groups]
            result[expert] = numbers * self.scales[expert].astype(np.float32)[groups]
        return result

    def sorted_by_group(self, xp: Any) -> tuple["CodedMatrix", Any]:
        """Returns the matrix with its rows sorted by group, and their order.

        The order is `[*experts, depth, 1]`.
        """
        order = xp.argsort(self.row_groups, axis=-2, stable=True).astype(np.int32)
        codes = xp.take_along_axis(self.codes, order, axis=-2)
        return dataclasses.replace(self, codes=codes, row_groups=None), order

    def for_shards(self, depth_shards: int, width_shards: int) -> "CodedMatrix":
        """Returns the same matrix, with whole groups and arrays that can be sharded as it is."""
        depth = self.codes.shape[-2]
        if self.row_groups is None:
            group = math.gcd(self.group, depth // depth_shards)
            rows = np.arange(0, depth, group) // self.group
            row_groups = None
        else:  # Every shard needs every group's scales.
            group = self.group
            rows = np.tile(np.arange(self.scales.shape[-2]), depth_shards)
            row_groups = self.row_groups.repeat(width_shards, axis=-1)
        zeros = None if self.zeros is None else self.zeros[..., rows, :]
        scales = self.scales[..., rows, :]
        return CodedMatrix(self.code, group, self.codes, scales, zeros, row_groups)
