"""The one way from a trainable weight to the form it is served in.

Loading and weight sync both go through `Layout.prepare`, so they cannot drift apart.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from maxtext_vllm.architecture import ModelConfig, VocabConfig
from maxtext_vllm.backends.cpu import library, matmul
from maxtext_vllm.layers.linear import Dense, TiedTable, tied_head
from maxtext_vllm.layers.moe import Moe
from maxtext_vllm.layers.parameters import Axes, MoEBiasVar, weights
from maxtext_vllm.quant.int8 import Quantized
from maxtext_vllm.runtime.split import WIDE, Split
from maxtext_vllm.sharding import MODEL, moved
from maxtext_vllm.transformer import EMBEDDING, Transformer

type Served = jax.Array | matmul.Packed | Quantized | TiedTable


@dataclasses.dataclass(frozen=True)
class _Recipe:
    """Weights with equal recipes and shapes share one compiled conversion."""

    split: Split
    axes: Axes
    rounding: jnp.dtype
    storage: jnp.dtype
    form: Literal["plain", "table", "packed", "packed table"] = "plain"
    matrices: tuple[int, ...] = ()
    vocab: VocabConfig | None = None
    summed: tuple[int, ...] = ()  # For 8 bits: the axes that share a scale.
    shares: int = 1  # Of a bias that each shard adds before their results are summed.


class Layout:
    """`dtype` is that of activations and the KV cache; weights are rounded to `weight_dtype`."""

    def __init__(
        self,
        config: ModelConfig,
        mesh: Mesh,
        dtype: DTypeLike,
        weight_dtype: DTypeLike | None = None,
        *,
        int8_weights: bool = False,
        int8_cache: bool = False,
    ) -> None:
        self.int8_weights, self.int8_cache = int8_weights, int8_cache
        self.config, self.mesh, self.dtype = config, mesh, jnp.dtype(dtype)
        self.split = Split.of(config, mesh)
        self.weight_dtype = jnp.dtype(weight_dtype or dtype)
        self.platform = mesh.devices.flat[0].platform
        self.on_cpu = self.platform == "cpu"
        self.native = (
            self.on_cpu and mesh.size == 1 and self.dtype in matmul.DTYPES and library.available()
        )
        model = Transformer(config)
        self.declared = weights(model)
        self._matrices = _matrices(model)

    def for_config(self, config: ModelConfig) -> "Layout":
        bits = {"int8_weights": self.int8_weights, "int8_cache": self.int8_cache}
        return Layout(config, self.mesh, self.dtype, self.weight_dtype, **bits)

    def prepare(self, path: str, value: Any) -> Served:
        """A new buffer on the mesh, which never aliases `value`. A device gets only its shard."""
        axes = self.declared[path].logical_axes
        if isinstance(value, np.ndarray):
            value = _resized(value, axes, self.split.shape(axes, value.shape), np)
        placed = moved(value, self._placement(axes, value.shape))
        return jax.block_until_ready(_convert(self._recipe(path, placed.dtype), placed))

    def abstract(self, path: str, source: DTypeLike) -> Served:
        """The shapes and shardings that `prepare` gives for a weight stored as `source`."""
        axes, shape = self.declared[path].logical_axes, self.declared[path].shape
        value = jax.ShapeDtypeStruct(shape, source, sharding=self._placement(axes, shape))
        served = jax.eval_shape(functools.partial(_convert, self._recipe(path, value.dtype)), value)

        def placed(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            return leaf.update(sharding=self.split.sharding(*(() if self.native else axes)))

        return jax.tree.map(placed, served)

    def _placement(self, axes: Axes, shape: tuple[int, ...]) -> NamedSharding:
        sizes = zip(axes, shape, self.split.shape(axes, shape), strict=True)
        return self.split.sharding(*(axis if now == then else None for axis, now, then in sizes))

    def _recipe(self, path: str, source: jnp.dtype) -> _Recipe:
        float32, vocab, declared = jnp.dtype(jnp.float32), self.config.vocab, self.declared[path]
        recipe = functools.partial(_Recipe, self.split, declared.logical_axes, self.weight_dtype)
        if isinstance(declared, MoEBiasVar):
            return dataclasses.replace(recipe(float32), rounding=float32)
        if path not in self._matrices and path != EMBEDDING:
            biases = {"/out/bias": self.split.head_axes, "/wo/bias": WIDE, "/wo_bias": (MODEL,)}
            over = next((axes for end, axes in biases.items() if path.endswith(end)), ())
            large = path.endswith("wkv_b/kernel")
            return recipe(self.dtype if large else float32, shares=self.split.size(*over))
        # The CPU kernel widens bfloat16 exactly as it reads, so float32 arithmetic needs no more.
        narrow = self.native and jnp.bfloat16 in (source, self.weight_dtype)
        storage = jnp.dtype(jnp.bfloat16) if narrow else self.dtype
        if path == EMBEDDING and not vocab.tied:
            return recipe(storage)
        matrices, summed = self._matrices.get(path, ((), (1,)))
        if self.int8_weights:
            recipe, storage = functools.partial(recipe, summed=summed), float32
        if path != EMBEDDING:
            return recipe(storage, "packed" if self.native else "plain", matrices)
        return recipe(storage, "packed table" if self.native else "table", vocab=vocab)


def _matrices(model: Transformer) -> dict[str, tuple[tuple[int, ...], tuple[int, ...]]]:
    """Each weight that is only multiplied by: (groups, depth, width), and the depth's axes."""
    found: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = {}
    for parts, module in nnx.iter_modules(model):
        path = "/".join(map(str, parts))
        if isinstance(module, Dense) and parts[-1] != "wkv_b":  # That one is used in two halves.
            found[f"{path}/kernel"] = (1, *module.matrix_shape), tuple(range(len(module.inputs)))
        elif isinstance(module, Moe):
            for name in "wi_0", "wi_1", "wo":
                found[f"{path}/{name}"] = getattr(module, name).shape, (1,)
    return found


def _resized(value: Any, axes: Axes, shape: tuple[int, ...], xp: Any) -> Any:
    for index, (axis, now, then) in enumerate(zip(axes, value.shape, shape, strict=True)):
        if now != then and axis == "kv_heads":
            value = xp.repeat(value, then // now, axis=index)
    padding = [(0, then - now) for now, then in zip(value.shape, shape, strict=True)]
    return value if value.shape == shape else xp.pad(value, padding)


@functools.partial(jax.jit, static_argnums=0)
def _convert(recipe: _Recipe, value: jax.Array) -> Served:
    def placed(array: jax.Array, axes: Axes = recipe.axes) -> jax.Array:
        return jax.lax.with_sharding_constraint(jnp.copy(array), recipe.split.sharding(*axes))

    value = _resized(value, recipe.axes, recipe.split.shape(recipe.axes, value.shape), jnp)
    if recipe.rounding not in (value.dtype, recipe.storage):
        bits = jnp.finfo(recipe.rounding)
        value = jax.lax.reduce_precision(value.astype(jnp.float32), bits.nexp, bits.nmant)
    value = value.astype(recipe.storage)
    if recipe.summed:
        return _quantized(recipe, Quantized.of(value, recipe.summed), placed)
    if recipe.form == "packed":
        return matmul.pack(value.reshape(recipe.matrices))
    if recipe.vocab is None:
        return placed(value / recipe.shares if recipe.shares > 1 else value)
    rounds = recipe.vocab.head_in_bfloat16 and value.dtype != jnp.bfloat16
    head = tied_head(value, recipe.vocab)
    if recipe.form == "table":
        return (
            TiedTable(placed(value), placed(head, recipe.axes[::-1])) if rounds else placed(value)
        )
    if rounds:
        return TiedTable(placed(value), matmul.pack(head.astype(jnp.bfloat16)[None]))
    return TiedTable(None, matmul.pack(head[None]))


def _quantized(recipe: _Recipe, weight: Quantized, placed: Callable[..., jax.Array]) -> Served:
    if recipe.form == "packed table":
        return TiedTable(None, matmul.pack(jax.tree.map(lambda array: array.T[None], weight)))
    if recipe.form == "packed":
        groups, _, width = recipe.matrices
        return matmul.pack(jax.tree.map(lambda array: array.reshape(groups, -1, width), weight))
    # Each shard of a summed axis gets a copy of the scales, so both arrays are split alike.
    shape = weight.values.shape
    local = recipe.split.sharding(*recipe.axes).shard_shape(shape)
    spread = [n // local[i] if i in recipe.summed else n for i, n in enumerate(shape)]
    return Quantized(placed(weight.values), placed(jnp.broadcast_to(weight.scales, spread)))
