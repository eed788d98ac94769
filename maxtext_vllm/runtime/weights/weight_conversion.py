"""The compiled programs that pad, round, pack and fuse a weight for `WeightPreparer`."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from maxtext_vllm.backends.xla.latent import UpByHead
from maxtext_vllm.model.architecture import Code, VocabConfig
from maxtext_vllm.model.layers.embedding import TiedTable, round_to, rounds_head
from maxtext_vllm.model.layers.linear import Matrices
from maxtext_vllm.model.layers.parameters import Axes
from maxtext_vllm.quant.base import (
    Arrays,
    FloatLinearMethod,
    LinearMethod,
    PreparingMethod,
    ServingMatrix,
)
from maxtext_vllm.quant.coded import CodedMatrix
from maxtext_vllm.runtime.sharding_plan import ShardingPlan
from maxtext_vllm.utils.lazy_tensor import Box, LazyTensor, box_shape
from maxtext_vllm.utils.placement import from_boxes, own_boxes

_BFLOAT16 = jnp.dtype(jnp.bfloat16)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to convert one parameter. Those with equal recipes and shapes share one program."""

    plan: ShardingPlan
    axes: Axes
    serving_axes: Axes
    rounding: jnp.dtype
    dtype: jnp.dtype
    method: FloatLinearMethod
    matrices: Matrices | None
    tied_vocab: VocabConfig | None
    coded: tuple[Code, PreparingMethod[CodedMatrix]] | None = None
    latent_value_dim: int = 0  # Of a kernel that becomes an `UpByHead`.


def lazily_resized(value: LazyTensor, axes: Axes, shape: tuple[int, ...]) -> LazyTensor:
    for index, (axis, now, then) in enumerate(zip(axes, value.shape, shape, strict=True)):
        if now != then:
            repeats = then // now if axis == "kv_heads" else 1
            value = value.take(index, np.arange(then) // repeats)
    return value


def placed_experts(read: Callable[[int], Any], count: int, sharding: NamedSharding) -> Any:
    """Stacks the trees of arrays that `read` gives, for those experts that this host has."""
    spans = {box[0] for box in own_boxes((count,), sharding.update(spec=sharding.spec[:1]))}
    stacks: list[dict[Box, np.ndarray]] = []
    for expert in sorted(each for span in spans for each in range(count)[span]):
        arrays, tree = jax.tree.flatten(read(expert))
        stacks = stacks or [_empty_shards(array, count, sharding) for array in arrays]
        for array, shards in zip(arrays, stacks, strict=True):
            for (experts, *within), shard in shards.items():
                if experts.start <= expert < experts.stop:
                    shard[expert - experts.start] = array[tuple(within)]
    pairs = zip(arrays, stacks, strict=True)
    placed = [from_boxes((count, *array.shape), sharding, shards) for array, shards in pairs]
    return jax.tree.unflatten(tree, placed)


def _empty_shards(one: np.ndarray, count: int, sharding: NamedSharding) -> dict[Box, np.ndarray]:
    boxes = own_boxes((count, *one.shape), sharding)
    return {box: np.empty(box_shape(box), one.dtype) for box in boxes}


@functools.partial(jax.jit, static_argnums=0)
def convert(recipe: Recipe, value: jax.Array) -> Any:
    value = recipe.plan.resized(value, recipe.axes, jnp)
    if recipe.rounding not in (value.dtype, recipe.dtype):
        value = round_to(value, recipe.rounding)
    result: Any = value.astype(recipe.dtype)
    sharding = recipe.plan.sharding(*recipe.serving_axes)
    if recipe.tied_vocab:
        result = _tied_table(result, recipe.tied_vocab, recipe.method)
    elif recipe.latent_value_dim:
        result = UpByHead.of(result, recipe.latent_value_dim, recipe.method)
    elif recipe.matrices:
        matrix = result.reshape(matrix_shape(value.shape, recipe.matrices))
        shards = shard_counts(sharding, matrix.shape)
        if recipe.coded:
            code, method = recipe.coded
            result = method.prepare(
                CodedMatrix.rounded(matrix, code).for_shards(*shards), shards[0]
            )
        else:
            result = recipe.method.prepare(matrix, shards[0])
    return _new_buffers(result, sharding)


@functools.partial(jax.jit, static_argnums=(0, 1))
def prepare_coded(
    method: PreparingMethod[CodedMatrix], sharding: NamedSharding, matrix: CodedMatrix
) -> Arrays:
    depth_shards, _ = shard_counts(sharding, matrix.codes.shape)
    return _new_buffers(method.prepare(matrix, depth_shards), sharding)


def _new_buffers(arrays: Arrays, sharding: NamedSharding) -> Arrays:
    return jax.tree.map(lambda x: jax.lax.with_sharding_constraint(jnp.copy(x), sharding), arrays)


def matrix_shape(shape: tuple[int, ...], matrices: Matrices) -> tuple[int, ...]:
    groups = shape[: matrices.grouped]
    sizes = shape[len(groups) :]
    return *groups, math.prod(sizes[: matrices.input_axes]), math.prod(sizes[matrices.input_axes :])


def shard_counts(sharding: NamedSharding, shape: tuple[int, ...]) -> tuple[int, int]:
    """Returns how many shards a matrix has along its depth, and along its width."""
    *_, depth, width = sharding.shard_shape(shape)
    return shape[-2] // depth, shape[-1] // width


def _tied_table(table: jax.Array, vocab: VocabConfig, method: FloatLinearMethod) -> TiedTable:
    if method.quantized or not rounds_head(vocab, table.dtype):
        return TiedTable(ServingMatrix(method.prepare_table(table), method))
    head = round_to(table, _BFLOAT16).astype(method.input_dtype(_BFLOAT16, table.dtype))
    return TiedTable(ServingMatrix(method.prepare_table(head), method), rows=table)


@functools.cache
def sharded_fuser(
    method: LinearMethod, plan: ShardingPlan, axes: Axes, index: int, widths: tuple[int, ...]
) -> jax.stages.Wrapped:
    spec = plan.spec(axes)
    fuse = functools.partial(method.fuse, index=index, widths=widths)
    sharded = jax.shard_map(fuse, mesh=plan.mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return jax.jit(sharded, donate_argnums=0)
