"""LoRA's updates, for a different adapter in each row."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from maxtext_vllm.lora.method import LoraStacks

_OPERANDS_BEFORE = 2
_OPERANDS_EACH = 4


def lora_matmul(
    x: Array, products: Sequence[Array], stacks: LoraStacks, slots: Array
) -> Sequence[Array]:
    """Adds each row's LoRA update to the products, in place and all in float32."""
    operands = [array for part in zip(products, *stacks, strict=True) for array in part]
    results = [jax.ShapeDtypeStruct(product.shape, jnp.float32) for product in products]
    aliases = {_OPERANDS_BEFORE + _OPERANDS_EACH * index: index for index in range(len(products))}
    call = jax.ffi.ffi_call("maxtext_lora", results, input_output_aliases=aliases)
    return call(x, slots, *operands)
