"""Symmetric 8-bit numbers with float32 scales, for weights, activations and the KV cache.

FP8 is e4m3, kept as unsigned bytes: XLA on a CPU would widen a whole array of floats to update it,
and Triton has no such type on Ampere.
"""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from maxtext_vllm.model.architecture import Code

type EightBit = Literal["int8", "fp8"]

STORED: dict[EightBit, jnp.dtype] = {"int8": jnp.dtype(jnp.int8), "fp8": jnp.dtype(jnp.uint8)}
_LARGEST = {"int8": 127, "fp8": 448}


def numbers(values: Array) -> Array:
    """Returns the float32 numbers that stored int8 or FP8 bytes stand for."""
    if values.dtype == jnp.uint8:
        values = jax.lax.bitcast_convert_type(values, jnp.float8_e4m3fn)
    return values.astype(jnp.float32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """Stands for `values * scales`. The scales have size 1 on the axes that a product sums over."""

    values: Array
    scales: Array

    @classmethod
    def of(cls, x: Array, axes: tuple[int, ...], kind: EightBit = "int8") -> "Quantized":
        """Quantizes `x`, with scales shared along `axes`. A NaN or infinity gives a NaN scale."""
        x = x.astype(jnp.float32)
        largest = _LARGEST[kind]
        scales = jnp.abs(x).max(axes, keepdims=True) / largest
        scales = jnp.where(jnp.isfinite(x).all(axes, keepdims=True), scales, jnp.nan)
        scaled = x / jnp.where(scales > 0, scales, 1)
        if kind == "int8":
            return cls(jnp.round(scaled).astype(jnp.int8), scales)
        rounded = jnp.clip(jnp.nan_to_num(scaled), -largest, largest).astype(jnp.float8_e4m3fn)
        return cls(jax.lax.bitcast_convert_type(rounded, jnp.uint8), scales)


def rounded_input(x: Float[Array, "rows depth"], code: Code, block: int) -> tuple[Array, Array]:
    """Rounds a product's input to go with weights in `code`: to FP8 with those, or else to int8.

    It returns the bytes, and a scale for each `block` of each row. No row affects another.
    """
    rounded = Quantized.of(x.reshape(len(x), -1, block), (2,), "fp8" if code == "fp8" else "int8")
    return rounded.values.reshape(x.shape), rounded.scales[..., 0]
