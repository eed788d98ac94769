"""Projections. A kernel is a trainable array, or a `ServingMatrix` in any format."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from maxtext_vllm.backends.residuals import saved
from maxtext_vllm.backends.xla.matmul import matmul, merged_matmul, trained_matmul
from maxtext_vllm.compat.qwix import rules as qwix_rules
from maxtext_vllm.model.layers.parameters import Axes, declare
from maxtext_vllm.quant.base import LinearMethod, ServingMatrix


class Matrices(NamedTuple):
    """Weights that are only multiplied by, all by the same input, and so are served fused.

    A module lists its own in `matrices`, by their paths within it.
    """

    paths: tuple[str, ...]
    input_axes: int = 1
    grouped: bool = False  # The first axis counts experts.


def kernels_of(*layers: str, input_axes: int = 1) -> Matrices:
    return Matrices(tuple(f"{layer}/kernel" for layer in layers), input_axes)


class AdaptedKernel(NamedTuple):
    """A frozen kernel with its LoRA, which is already scaled, for a float32 model."""

    base: Array
    a: Array
    b: Array


class Dense(nnx.Module):
    """MaxText's `DenseGeneral`: the kernel's input axes come first."""

    fuses = True  # Whether its product may be taken together with others of the same input.

    def __init__(
        self, inputs: tuple[int, ...], outputs: tuple[int, ...], axes: Axes, *, bias: bool = False
    ) -> None:
        self.inputs = inputs
        self.outputs = outputs
        self.kernel = declare(inputs + outputs, axes)
        self.bias = declare(outputs, axes[len(inputs) :]) if bias else None

    def __call__(
        self,
        x: Array,
        num_tokens: Array | None = None,
        *,
        all_reduce: Callable[[Array], Array] | None = None,
        in_float32: bool = False,
    ) -> Array:
        """Projects `x`. `all_reduce` sums the shards of the input axes before the bias is added."""
        kernel = self.kernel.get_value()
        if isinstance(kernel, ServingMatrix):
            (y,) = _served_products(x, kernel, [self], num_tokens, in_float32)
        else:
            dtype = jnp.float32 if in_float32 or _keeps_float32() else x.dtype
            y = saved(self._trained_product(x, kernel, dtype))
        y = self.add_bias(all_reduce(y) if all_reduce else y)
        return y if in_float32 else y.astype(x.dtype)

    def _trained_product(self, x: Array, kernel: Any, dtype: DTypeLike) -> Array:
        rows = x.reshape(*x.shape[: -len(self.inputs)], -1)
        depth = rows.shape[-1]
        if isinstance(kernel, AdaptedKernel):
            base, a, b = kernel
            y = merged_matmul(rows.reshape(-1, depth), base.reshape(depth, -1), a, b)
        elif qwix_rules.name_of(self):  # Qwix finds a layer to adapt by this product.
            return matmul(x, kernel, len(self.inputs), dtype)
        else:
            y = trained_matmul(rows, kernel.reshape(depth, -1), dtype)
        return y.reshape(*rows.shape[:-1], *self.outputs[:-1], -1)  # A head may be cut down.

    def add_bias(self, y: Array) -> Array:
        return y if self.bias is None else y + self.bias[...]


def _keeps_float32() -> bool:
    """Returns whether a trainable product gives float32, as the serving kernels do off a GPU.

    On a GPU its cotangent would be float32 too, and halve the speed of both backward products.
    """
    return jax.default_backend() != "gpu"


def project(x: Array, layers: Sequence[Dense], num_tokens: Array | None) -> list[Array]:
    """Applies to `x` each of `layers`, which form one `Matrices`.

    The results may have a wider dtype than `x`.
    """
    kernel = layers[0].kernel.get_value()
    if not isinstance(kernel, ServingMatrix):
        return [layer(x, in_float32=_keeps_float32()) for layer in layers]
    if not layers[0].fuses:
        return [layer(x, num_tokens) for layer in layers]
    products = _served_products(x, kernel, layers, num_tokens, in_float32=False)
    return [layer.add_bias(y) for layer, y in zip(layers, products, strict=True)]


def _served_products(
    x: Array,
    kernel: ServingMatrix[LinearMethod],
    layers: Sequence[Dense],
    num_tokens: Array | None,
    in_float32: bool,
) -> list[Array]:
    inputs = layers[0].inputs
    rows = x.reshape(-1, math.prod(inputs))
    widths = [math.prod(layer.outputs) for layer in layers]
    products = kernel.method.matmul(rows, kernel.arrays, widths, num_tokens, in_float32)
    leading = x.shape[: -len(inputs)]
    return [y.reshape(*leading, *layer.outputs) for layer, y in zip(layers, products, strict=True)]
