"""Projections and the embedding table."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from maxtext_vllm.architecture import VocabConfig
from maxtext_vllm.backends.cpu.matmul import Packed, columns
from maxtext_vllm.backends.xla.matmul import packed_products, product
from maxtext_vllm.layers.parameters import Axes, declare
from maxtext_vllm.quant.int8 import Quantized


class Dense(nnx.Module):
    """MaxText's `DenseGeneral`: the kernel's input axes come first."""

    def __init__(
        self, inputs: tuple[int, ...], outputs: tuple[int, ...], axes: Axes, *, bias: bool = False
    ) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.kernel = declare(inputs + outputs, axes)
        self.bias = declare(outputs, axes[len(inputs) :]) if bias else None

    def __call__(self, x: Array, live: Array | None = None, *, in_float32: bool = False) -> Array:
        y = product(x, self.kernel.get_value(), len(self.inputs), live)
        return self.finish(x, y, in_float32)

    def finish(self, x: Array, y: Array, in_float32: bool) -> Array:
        y = y.reshape(*x.shape[: -len(self.inputs)], *self.outputs)
        if self.bias is not None:
            y += self.bias[...]
        return y if in_float32 else y.astype(x.dtype)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return math.prod(self.inputs), math.prod(self.outputs)


def project(
    x: Array, layers: Sequence[Dense], live: Array | None, *, in_float32: bool = False
) -> list[Array]:
    """Several layers on one input. Their weights stay apart, so that each can be synced alone."""
    kernels = [layer.kernel.get_value() for layer in layers]
    if not all(isinstance(kernel, Packed) for kernel in kernels):
        return [layer(x, live, in_float32=in_float32) for layer in layers]
    products = packed_products(x, kernels, len(layers[0].inputs), live)
    return [layer.finish(x, y, in_float32) for layer, y in zip(layers, products, strict=True)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TiedTable:
    """A served table with its output head made ahead. With no `rows`, look-ups read the head."""

    rows: Float[Array, "vocab embed"] | None
    head: Float[Array, "embed vocab"] | Packed


def tied_head(
    table: Float[Array, "vocab embed"], config: VocabConfig
) -> Float[Array, "embed vocab"]:
    if config.head_in_bfloat16 and table.dtype != jnp.bfloat16:
        # Unlike a pair of casts, this is a rounding that XLA may not optimise away.
        rounded = jax.lax.reduce_precision(table.astype(jnp.float32), 8, 7)
        return rounded.astype(table.dtype).T
    return table.T


class Embed(nnx.Module):
    def __init__(self, config: VocabConfig) -> None:
        self.config = config
        self.embedding = declare((config.size, config.embed_dim), ("vocab", "embed_vocab"))

    def __call__(
        self, tokens: Int[Array, "*tokens"], dtype: jnp.dtype
    ) -> Float[Array, "*tokens embed"]:
        table = self.embedding.get_value()
        if isinstance(table, TiedTable):
            table = table.head if table.rows is None else table.rows
        x = columns(table, tokens) if isinstance(table, Packed) else table[tokens]
        # An id outside the table gives NaN rather than some other token's row.
        x = jnp.where(((tokens >= 0) & (tokens < self.config.size))[..., None], x, jnp.nan)
        return x.astype(dtype) * jnp.asarray(self.config.embedding_scale, dtype)

    def attend(
        self, x: Float[Array, "*tokens embed"], live: Array | None
    ) -> Float[Array, "*tokens vocab"]:
        table = self.embedding.get_value()
        if isinstance(table, TiedTable):
            return product(x, table.head, 1, live)
        head = table.T if isinstance(table, Quantized) else tied_head(table, self.config)
        return product(x, head, 1, live)
