"""A different LoRA adapter for each token, on top of a matrix in any format."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from maxtext_vllm.quant.base import Arrays, LinearMethod, Products, ServingMatrix

LORA = "+lora"  # After a serving matrix's name, it names that matrix's `LoraStacks`.


class LoraStacks(NamedTuple):
    """The adapters in every slot, for each of some fused matrices. `b` holds their scales.

    A matrix that is split by its inputs has `a` split, and its shards' updates are summed with its
    own products. One that is split by its outputs has `b` split. Past an adapter's own rank in
    `ranks`, its rows are zeros.
    """

    a: Sequence[Float[Array, "slots rank depth"]]
    b: Sequence[Float[Array, "slots rank width"]]
    ranks: Sequence[Int[Array, " slots"]]


class ExpertStacks(NamedTuple):
    """As `LoraStacks`, for routed experts."""

    a: Sequence[Float[Array, "slots experts depth rank"]]
    b: Sequence[Float[Array, "slots experts rank width"]]


def stack_specs(matrix: PartitionSpec) -> Any:
    """Returns how the stacks of a matrix, or of every expert's, are sharded."""
    *experts, depth, width = [None, None, *matrix][-max(len(matrix), 2) :]
    spec: Any = PartitionSpec
    if experts:
        return ExpertStacks(spec(None, *experts, depth, None), spec(None, *experts, None, width))
    return LoraStacks(spec(None, None, depth), spec(None, None, width), spec())


class LoraProducts(Products, Protocol):
    """What LoRA needs of a back end."""

    def lora_matmul(
        self, x: Array, products: Sequence[Array], stacks: LoraStacks, slots: Array
    ) -> Sequence[Array]: ...

    def sort_by_group(self, groups: Array, count: int) -> tuple[Array, Array, Array]: ...


@dataclasses.dataclass(frozen=True)
class LoraLinearMethod(LinearMethod):
    """Its arrays are the matrix's own, the stacks, and each row's slot.

    `base` is None for a kernel that is served as a plain array, as a router's is.
    """

    base: LinearMethod | None
    backend: LoraProducts

    def matmul(
        self,
        x: Array,
        arrays: tuple[Arrays, LoraStacks, Array],
        widths: Sequence[int],
        num_tokens: Array | None,
        in_float32: bool,
    ) -> Sequence[Array]:
        own, stacks, slots = arrays
        if self.base:
            products = self.base.matmul(x, own, widths, num_tokens, in_float32)
        else:
            products = [self.backend.matmul(x, own, in_float32=in_float32)]
        return self.backend.lora_matmul(x, products, stacks, slots)

    def grouped_matmul(
        self,
        x: Array,
        arrays: tuple[Arrays, ExpertStacks, Array],
        widths: Sequence[int],
        group_sizes: Array,
    ) -> Sequence[Array]:
        """Groups the rows again, by slot and expert, so that each meets only its own factors."""
        own, stacks, slots = arrays
        assert self.base is not None
        products = self.base.grouped_matmul(x, own, widths, group_sizes)
        experts = len(group_sizes)
        count = len(stacks.a[0]) * experts
        expert = (jnp.arange(len(x))[:, None] >= jnp.cumsum(group_sizes)).sum(axis=1)
        groups = jnp.where((slots >= 0) & (expert < experts), slots * experts + expert, count)
        order, places, sizes = self.backend.sort_by_group(groups, count)
        adapted = []
        for product, *factors in zip(products, stacks.a, stacks.b, strict=True):
            rows = x[order]
            for factor in factors:
                kernels = factor.reshape(count, *factor.shape[2:])
                rows = self.backend.grouped_matmul(rows.astype(x.dtype), kernels, sizes)
            adapted.append((product + rows[places]).astype(product.dtype))
        return adapted


def with_adapters(
    weights: Mapping[str, Any], slots: Int[Array, " tokens"], backend: LoraProducts
) -> dict[str, Any]:
    """Returns one layer's weights, with LoRA applied to each matrix that has stacks among them."""
    adapted = dict(weights)
    for name, weight in weights.items():
        if stacks := weights.get(name + LORA):
            is_plain = not isinstance(weight, ServingMatrix)
            own, base = (weight, None) if is_plain else (weight.arrays, weight.method)
            adapted[name] = ServingMatrix((own, stacks, slots), LoraLinearMethod(base, backend))
    return adapted


def arrays_for_rows(matrix: ServingMatrix, tokens: Int[Array, " rows"]) -> Arrays:
    """Returns a matrix's arrays for a product with the rows of these tokens."""
    if not isinstance(matrix.method, LoraLinearMethod):
        return matrix.arrays
    own, stacks, slots = matrix.arrays
    return own, stacks, slots[tokens]
