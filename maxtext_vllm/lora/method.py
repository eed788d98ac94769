"""A different LoRA adapter for each token, on top of a matrix in any format."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from maxtext_vllm.quant.base import Arrays, LinearMethod, ServingMatrix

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

    @staticmethod
    def specs(matrix: PartitionSpec) -> Any:
        depth, width = [None, None, *matrix][-2:]
        sides: list[Any] = [PartitionSpec(None, None, axis) for axis in (depth, width)]
        sides.append(PartitionSpec())
        return LoraStacks(*sides)


type LoraMatmul = Callable[[Array, Sequence[Array], LoraStacks, Array], Sequence[Array]]
"""Takes x, its products with the matrices, the stacks and each row's slot. Adapts the products."""


@dataclasses.dataclass(frozen=True)
class LoraLinearMethod(LinearMethod):
    base: LinearMethod
    add_updates: LoraMatmul

    def matmul(
        self,
        x: Array,
        arrays: tuple[Arrays, LoraStacks, Array],
        widths: Sequence[int],
        num_tokens: Array | None,
        in_float32: bool,
    ) -> Sequence[Array]:
        own, stacks, slots = arrays
        products = self.base.matmul(x, own, widths, num_tokens, in_float32)
        return self.add_updates(x, products, stacks, slots)

    def grouped_matmul(
        self, x: Array, arrays: Arrays, widths: Sequence[int], group_sizes: Array
    ) -> Sequence[Array]:
        raise TypeError("Routed experts have no adapters.")


def with_adapters(
    weights: Mapping[str, Any], slots: Int[Array, " tokens"], add_updates: LoraMatmul
) -> dict[str, Any]:
    """Returns one layer's weights, with LoRA applied to each matrix that has stacks among them."""
    adapted = dict(weights)
    for name, weight in weights.items():
        if stacks := weights.get(name + LORA):
            method = LoraLinearMethod(weight.method, add_updates)
            adapted[name] = ServingMatrix((weight.arrays, stacks, slots), method)
    return adapted
