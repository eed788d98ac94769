"""What a weight format must do, and a matrix that is held in one."""

import abc
import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

type Arrays = Any
"""A tree of arrays, in a method's own form."""


class Products(Hashable, Protocol):
    """A back end's matrix products. A kernel may be of integers, and is read as `x`'s dtype.

    Both accumulate in float32, and give either that or `x`'s dtype, whichever is quicker.
    """

    def matmul(
        self,
        x: Float[Array, "rows depth"],
        kernel: Float[Array, "depth width"],
        *,
        in_float32: bool = False,
    ) -> Float[Array, "rows width"]: ...

    def grouped_matmul(
        self,
        x: Float[Array, "rows depth"],
        kernels: Float[Array, "groups depth width"],
        group_sizes: Int[Array, " groups"],
    ) -> Float[Array, "rows width"]:
        """Multiplies the first `group_sizes[0]` rows by `kernels[0]`, and so on.

        Rows past the last group give 0.
        """


class LinearMethod(abc.ABC):
    """One format for matrices. Methods are hashable: they are part of a compiled program's key."""

    def fuse(
        self, fused: Arrays | None, part: Arrays, index: int, widths: tuple[int, ...]
    ) -> Arrays:
        """Puts one device's shard of a matrix among those that take the same input.

        `widths` are in proportion to the matrices'. They come in any order, and the first makes
        room for all: parts that waited for each other would leave holes in a GPU's memory.
        """
        return _write_columns(fused, part, sum(widths[:index]), widths[index], sum(widths))

    @abc.abstractmethod
    def matmul(
        self,
        x: Float[Array, "rows depth"],
        arrays: Arrays,
        widths: Sequence[int],
        num_tokens: Array | None,
        in_float32: bool,
    ) -> Sequence[Float[Array, "rows width"]]:
        """Returns `x` times each fused matrix. Rows from `num_tokens` on are padding."""

    @abc.abstractmethod
    def grouped_matmul(
        self,
        x: Float[Array, "rows depth"],
        arrays: Arrays,
        widths: Sequence[int],
        group_sizes: Int[Array, " groups"],
    ) -> Sequence[Float[Array, "rows width"]]: ...


class PreparingMethod[Matrix](LinearMethod):
    @abc.abstractmethod
    def prepare(self, matrix: Matrix, depth_shards: int) -> Arrays:
        """Converts a `[*groups, depth, width]` matrix to this method's arrays.

        On a mesh, each array is partitioned as the matrix is. So it must have the matrix's rank,
        and sizes that the shards divide.
        """


class FloatLinearMethod(PreparingMethod[Array]):
    """Takes matrices of floats, which it may quantize."""

    quantized = False

    @abc.abstractmethod
    def input_dtype(self, source: jnp.dtype, dtype: jnp.dtype) -> jnp.dtype:
        """Returns the dtype for `prepare`, given the weight's (`source`) and the activations'."""

    @abc.abstractmethod
    def prepare_table(self, table: Float[Array, "vocab embed"]) -> Arrays:
        """Converts an embedding table that is also the output head to this method's arrays."""

    @abc.abstractmethod
    def lookup(self, arrays: Arrays, token_ids: Int[Array, " tokens"]) -> Array:
        """Returns the tokens' rows of a table from `prepare_table`."""

    def table_as_head(self, arrays: Arrays) -> Arrays:
        """Returns a table from `prepare_table` in the form that `matmul` takes, with no copy."""
        return jax.tree.map(jnp.transpose, arrays)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ServingMatrix[Method: LinearMethod]:
    """A matrix, or several that are fused, with the method that multiplies by it."""

    arrays: Arrays
    method: Method = dataclasses.field(metadata={"static": True})


@functools.partial(jax.jit, static_argnums=(2, 3, 4), donate_argnums=0)
def _write_columns(
    fused: Arrays | None, part: Arrays, start: int, width: int, total: int
) -> Arrays:
    def room(array: Array) -> Array:
        return jnp.zeros((*array.shape[:-1], array.shape[-1] * total // width), array.dtype)

    def write(whole: Array, array: Array) -> Array:
        first = array.shape[-1] * start // width
        return jax.lax.dynamic_update_slice_in_dim(whole, array, first, axis=array.ndim - 1)

    return jax.tree.map(write, jax.tree.map(room, part) if fused is None else fused, part)


def split_columns(y: Array, widths: Sequence[int]) -> Sequence[Array]:
    return jax.lax.split(y, widths, axis=y.ndim - 1) if len(widths) > 1 else [y]


def put_part(parts: tuple[Any, ...] | None, part: Any, index: int, count: int) -> tuple[Any, ...]:
    """Fuses by keeping each part as it is."""
    parts = parts or (None,) * count
    return *parts[:index], part, *parts[index + 1 :]


def group_of_rows(rows: int, group_sizes: Array) -> Int[Array, " rows"]:
    """Returns each row's group. Rows past the last group count as part of it."""
    return (jnp.arange(rows)[:, None] >= jnp.cumsum(group_sizes)[:-1]).sum(axis=1)
