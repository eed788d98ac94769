"""The one way from a trainable weight to the form it is served in.

Loading and weight sync both go through `Layout.prepare`, so they cannot drift apart.
"""

import dataclasses
import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from maxtext_vllm.architecture import ModelConfig, VocabConfig
from maxtext_vllm.kernels.cpu import library, matmul
from maxtext_vllm.layers.linear import Dense, TiedTable, tied_head
from maxtext_vllm.layers.moe import Moe
from maxtext_vllm.layers.parameters import MoEBiasVar, weights
from maxtext_vllm.sharding import sharding_for
from maxtext_vllm.transformer import EMBEDDING, Transformer

type Served = jax.Array | matmul.Packed | TiedTable


@dataclasses.dataclass(frozen=True)
class _Recipe:
    """Weights with equal recipes and shapes share one compiled conversion."""

    rounding: jnp.dtype
    storage: jnp.dtype
    form: Literal["plain", "table", "packed", "packed table"]
    matrices: tuple[int, ...] = ()
    vocab: VocabConfig | None = None


class Layout:
    """`dtype` is that of activations and the KV cache; weights are rounded to `weight_dtype`."""

    def __init__(
        self,
        config: ModelConfig,
        mesh: Mesh,
        dtype: DTypeLike,
        weight_dtype: DTypeLike | None = None,
    ) -> None:
        self.config, self.mesh, self.dtype = config, mesh, jnp.dtype(dtype)
        self.weight_dtype = jnp.dtype(weight_dtype or dtype)
        self.on_cpu = mesh.devices.flat[0].platform == "cpu"
        self.native = (
            self.on_cpu and mesh.size == 1 and self.dtype in matmul.DTYPES and library.available()
        )
        model = Transformer(config)
        self.declared = weights(model)
        self._matrices = _matrices(model)

    def prepare(self, path: str, value: Any) -> Served:
        """A new buffer on the mesh, which never aliases `value`."""
        declared = self.declared[path]
        placed = jax.device_put(
            value, sharding_for(self.mesh, declared.logical_axes, declared.shape)
        )
        return jax.block_until_ready(_convert(self._recipe(path, placed.dtype), placed))

    def _recipe(self, path: str, source: jnp.dtype) -> _Recipe:
        float32, vocab = jnp.dtype(jnp.float32), self.config.vocab
        if isinstance(self.declared[path], MoEBiasVar):
            return _Recipe(float32, float32, "plain")
        if path not in self._matrices and path != EMBEDDING:
            large = path.endswith("wkv_b/kernel")
            return _Recipe(self.weight_dtype, self.dtype if large else float32, "plain")
        # The CPU kernel widens bfloat16 exactly as it reads, so float32 arithmetic needs no more.
        narrow = self.native and jnp.bfloat16 in (source, self.weight_dtype)
        storage = jnp.dtype(jnp.bfloat16) if narrow else self.dtype
        if path != EMBEDDING:
            form: Literal["packed", "plain"] = "packed" if self.native else "plain"
            return _Recipe(self.weight_dtype, storage, form, self._matrices[path])
        if not vocab.tied:
            return _Recipe(self.weight_dtype, storage, "plain")
        return _Recipe(
            self.weight_dtype, storage, "packed table" if self.native else "table", vocab=vocab
        )


def _matrices(model: Transformer) -> dict[str, tuple[int, ...]]:
    """The weights that are only ever multiplied by, each as (groups, depth, width)."""
    found: dict[str, tuple[int, ...]] = {}
    for parts, module in nnx.iter_modules(model):
        path = "/".join(map(str, parts))
        if isinstance(module, Dense) and parts[-1] != "wkv_b":  # That one is used in two halves.
            found[f"{path}/kernel"] = (1, *module.matrix_shape)
        elif isinstance(module, Moe):
            found |= {
                f"{path}/{name}": getattr(module, name).shape for name in ("wi_0", "wi_1", "wo")
            }
    return found


@functools.partial(jax.jit, static_argnums=0)
def _convert(recipe: _Recipe, value: jax.Array) -> Served:
    if recipe.rounding not in (value.dtype, recipe.storage):
        bits = jnp.finfo(recipe.rounding)
        value = jax.lax.reduce_precision(value.astype(jnp.float32), bits.nexp, bits.nmant)
    value = value.astype(recipe.storage)
    if recipe.form == "packed":
        return matmul.pack(value.reshape(recipe.matrices))
    if recipe.vocab is None:
        return jnp.copy(value)
    rounds = recipe.vocab.head_in_bfloat16 and value.dtype != jnp.bfloat16
    head = tied_head(value, recipe.vocab)
    if recipe.form == "table":
        return TiedTable(jnp.copy(value), head) if rounds else jnp.copy(value)
    if rounds:
        return TiedTable(jnp.copy(value), matmul.pack(head.astype(jnp.bfloat16)[None]))
    return TiedTable(None, matmul.pack(head[None]))
