"""The one way from a trainable weight to the form that it is served in.

Loading and weight sync both go through `WeightPreparer.prepare`, so they cannot drift apart.
"""

import dataclasses
import functools
import logging
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from maxtext_vllm.architecture import ModelConfig, VocabConfig
from maxtext_vllm.backends.select import serving_backend
from maxtext_vllm.config import Config
from maxtext_vllm.layers.embedding import TiedTable, round_to, rounds_head
from maxtext_vllm.layers.linear import Matrices
from maxtext_vllm.layers.parameters import Axes, stays_float32, weights
from maxtext_vllm.quant.base import Arrays, LinearMethod, ServingMatrix
from maxtext_vllm.runtime.sharding_plan import ShardingPlan
from maxtext_vllm.sharding import moved
from maxtext_vllm.transformer import EMBEDDING, Transformer, default_dtype

logger = logging.getLogger(__name__)

type ServingWeight = jax.Array | ServingMatrix | TiedTable

_FLOAT32 = jnp.dtype(jnp.float32)
_BFLOAT16 = jnp.dtype(jnp.bfloat16)


@dataclasses.dataclass(frozen=True)
class ServingSpec:
    """One of a module's serving weights: the parameters that it is made of, and its logical axes.

    It goes by the first of those parameters' paths.
    """

    paths: tuple[str, ...]
    axes: Axes
    matrices: Matrices | None = None

    @property
    def name(self) -> str:
        return self.paths[0]


def serving_specs(module: nnx.Module) -> dict[str, ServingSpec]:
    """By the path of each parameter."""
    declared = weights(module)
    specs = {path: ServingSpec((path,), v.logical_axes) for path, v in declared.items()}
    for keys, child in nnx.iter_modules(module):
        for matrices in getattr(child, "matrices", ()):
            paths = tuple("/".join([*map(str, keys), path]) for path in matrices.paths)
            axes = declared[paths[0]].logical_axes
            depth = int(matrices.grouped)
            flat_axes = *axes[: depth + 1], axes[depth + matrices.input_axes]
            specs |= dict.fromkeys(paths, ServingSpec(paths, flat_axes, matrices))
    return specs


@dataclasses.dataclass(frozen=True)
class _Recipe:
    """Parameters with equal recipes and shapes share one compiled conversion."""

    plan: ShardingPlan
    axes: Axes
    serving_axes: Axes
    rounding: jnp.dtype
    dtype: jnp.dtype
    method: LinearMethod
    matrices: Matrices | None
    tied_vocab: VocabConfig | None


class WeightPreparer:
    """`dtype` is that of activations and the KV cache; weights are rounded to `weight_dtype`."""

    def __init__(self, config: ModelConfig, mesh: Mesh, settings: Config) -> None:
        if settings.enable_dp_attention and mesh.size > 1:
            logger.warning(
                "enable_dp_attention is not implemented. The answers are the same, but where there "
                "are more devices than KV heads, several hold a copy of a head's KV cache."
            )
        self.config = config
        self.settings = settings
        self.plan = ShardingPlan.of(config, mesh)
        self.dtype = jnp.dtype(settings.dtype or default_dtype(mesh.devices.flat[0]))
        self.weight_dtype = jnp.dtype(settings.weight_dtype or self.dtype)
        self.backend = serving_backend(mesh, self.dtype)
        self.method = self.backend.linear_method(int8=bool(settings.quantization))
        model = Transformer(config)
        self.declared = weights(model)
        self.specs = serving_specs(model)

    @property
    def least_bytes_per_parameter(self) -> int:
        if self.method.quantized:
            return 1
        return self.method.input_dtype(_BFLOAT16, self.dtype).itemsize

    def prepare(self, tensors: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, ServingWeight]]:
        """Each serving weight by name, once its last part has come.

        It is a new buffer on the mesh, which aliases no tensor. A device gets only its shard.
        """
        begun: dict[str, Any] = {}
        seen = set()
        for path, tensor in tensors:
            spec = self.specs[path]
            arrays = self._add(begun.pop(spec.name, None), path, self._convert(path, tensor))
            begun[spec.name] = jax.block_until_ready(arrays)
            del tensor, arrays  # Or they would live on while the next is read.
            seen.add(path)
            if seen.issuperset(spec.paths):
                yield spec.name, self._finish(spec, begun.pop(spec.name))

    def abstract(self, stored: DTypeLike) -> dict[str, ServingWeight]:
        """The shapes and shardings that `prepare` gives, for parameters of this dtype."""

        def prepared(spec: ServingSpec, values: list[Any]) -> ServingWeight:
            arrays = None
            for path, value in zip(spec.paths, values, strict=True):
                arrays = self._add(arrays, path, _convert(self._recipe(path, value.dtype), value))
            return self._finish(spec, arrays)

        result = {}
        for spec in dict.fromkeys(self.specs.values()):
            values = [jax.ShapeDtypeStruct(self.declared[p].shape, stored) for p in spec.paths]
            shapes = jax.eval_shape(functools.partial(prepared, spec), values)
            sharding = self.plan.sharding(*spec.axes)
            result[spec.name] = jax.tree.map(
                operator.methodcaller("update", sharding=sharding), shapes
            )
        return result

    def _convert(self, path: str, value: Any) -> Any:
        axes = self.declared[path].logical_axes
        if isinstance(value, np.ndarray):
            value = _resized(value, axes, self.plan.shape(axes, value.shape), np)
        placed = moved(value, self._placement(axes, value.shape))
        return _convert(self._recipe(path, placed.dtype), placed)

    def _add(self, fused: Arrays | None, path: str, part: Any) -> Any:
        spec = self.specs[path]
        if len(spec.paths) == 1:
            return part
        # Their other sizes are equal.
        declared = (self.declared[each] for each in spec.paths)
        widths = tuple(math.prod(self.plan.shape(v.logical_axes, v.shape)) for v in declared)
        index = spec.paths.index(path)
        if self.plan.mesh.size == 1:
            return self.method.fuse(fused, part, index, widths)
        return _sharded_fuser(self.method, self.plan, spec.axes, index, widths)(fused, part)

    def _finish(self, spec: ServingSpec, arrays: Any) -> ServingWeight:
        return ServingMatrix(arrays, self.method) if spec.matrices else arrays

    def _placement(self, axes: Axes, shape: tuple[int, ...]) -> NamedSharding:
        sizes = zip(axes, shape, self.plan.shape(axes, shape), strict=True)
        return self.plan.sharding(*(axis if now == then else None for axis, now, then in sizes))

    def _recipe(self, path: str, source: jnp.dtype) -> _Recipe:
        spec = self.specs[path]
        declared = self.declared[path]
        tied = path == EMBEDDING and self.config.vocab.tied
        exactness = _BFLOAT16 if self.weight_dtype == _BFLOAT16 else source
        if spec.matrices or tied:
            dtype = self.method.input_dtype(exactness, self.dtype)
        elif declared.logical_axes[0] == "vocab":
            dtype = self.backend.linear_method(int8=False).input_dtype(exactness, self.dtype)
        else:  # A kernel that a layer reads for itself, or a norm's scale, a bias or sinks.
            dtype = self.dtype if path.rpartition("/")[2] == "kernel" else _FLOAT32
        return _Recipe(
            plan=self.plan,
            axes=declared.logical_axes,
            serving_axes=spec.axes,
            rounding=_FLOAT32 if stays_float32(declared) else self.weight_dtype,
            dtype=dtype,
            method=self.method,
            matrices=spec.matrices and spec.matrices._replace(paths=()),
            tied_vocab=self.config.vocab if tied else None,
        )


def _resized(value: Any, axes: Axes, shape: tuple[int, ...], xp: Any) -> Any:
    for index, (axis, now, then) in enumerate(zip(axes, value.shape, shape, strict=True)):
        if now != then and axis == "kv_heads":
            value = xp.repeat(value, then // now, axis=index)
    padding = [(0, then - now) for now, then in zip(value.shape, shape, strict=True)]
    return value if value.shape == shape else xp.pad(value, padding)


@functools.partial(jax.jit, static_argnums=0)
def _convert(recipe: _Recipe, value: jax.Array) -> Any:
    value = _resized(value, recipe.axes, recipe.plan.shape(recipe.axes, value.shape), jnp)
    if recipe.rounding not in (value.dtype, recipe.dtype):
        value = round_to(value, recipe.rounding)
    result: Any = value.astype(recipe.dtype)
    sharding = recipe.plan.sharding(*recipe.serving_axes)
    if recipe.tied_vocab:
        result = _tied_table(result, recipe.tied_vocab, recipe.method)
    elif recipe.matrices:
        groups = value.shape[: recipe.matrices.grouped]
        depth = math.prod(value.shape[len(groups) :][: recipe.matrices.input_axes])
        matrix = result.reshape(*groups, depth, -1)
        depth_shards = depth // sharding.shard_shape(matrix.shape)[-2]
        result = recipe.method.prepare(matrix, depth_shards)
    return jax.tree.map(lambda x: jax.lax.with_sharding_constraint(jnp.copy(x), sharding), result)


def _tied_table(table: jax.Array, vocab: VocabConfig, method: LinearMethod) -> TiedTable:
    if method.quantized or not rounds_head(vocab, table.dtype):
        return TiedTable(ServingMatrix(method.prepare_table(table), method))
    head = round_to(table, _BFLOAT16).astype(method.input_dtype(_BFLOAT16, table.dtype))
    return TiedTable(ServingMatrix(method.prepare_table(head), method), rows=table)


@functools.cache
def _sharded_fuser(
    method: LinearMethod, plan: ShardingPlan, axes: Axes, index: int, widths: tuple[int, ...]
) -> jax.stages.Wrapped:
    spec = plan.spec(axes)
    fuse = functools.partial(method.fuse, index=index, widths=widths)
    sharded = jax.shard_map(fuse, mesh=plan.mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return jax.jit(sharded, donate_argnums=0)
