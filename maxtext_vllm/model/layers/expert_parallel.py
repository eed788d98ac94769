"""Splits the experts among devices in the dense pass. The compiler cannot partition their product.

Tokens go to the experts, since a layer's tokens are far smaller than its experts.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec
from jaxtyping import Array

from maxtext_vllm.backends.shards import mesh_of
from maxtext_vllm.backends.xla.experts import ExpertShard, Routed
from maxtext_vllm.mesh_axes import TENSOR_AXES, expert_axes

HEADROOM = 2  # A device expects up to this many times its even share of the tokens.


def split_experts[M](
    mix: Callable[[M, Routed, ExpertShard], Array], moe: M, routed: Routed, experts: int
) -> Array:
    """Returns what `mix` gives for all the experts, computing only its own on each device."""
    mesh = mesh_of(routed.x)
    if mesh.size <= 1 or mesh.manual_axes or mesh.explicit_axes:
        return mix(moe, routed, ExpertShard(0, experts))
    holders = expert_axes(mesh.shape, experts)
    copies = tuple(name for name in mesh.shape if name not in (*holders, *TENSOR_AXES))
    columns = tuple(name for name in mesh.shape if name in TENSOR_AXES)

    def size(*axes: str) -> int:
        return math.prod(mesh.shape[name] for name in axes)

    def is_weight(node: Any) -> bool:
        return isinstance(node, nnx.Variable)

    def axes_of(weight: Any) -> dict[str, int]:
        names = weight.get_metadata().get("logical_axes", ())
        return dict(zip(names, weight.shape, strict=True)) if "exp" in names else {}

    declared = jax.tree.leaves(moe, is_leaf=is_weight)
    if any(axes_of(weight).get("mlp_moe", 0) % size(*columns) for weight in declared):
        columns = ()
    mesh_axes = {"exp": holders, "mlp_moe": columns}
    specs = jax.tree.map(
        lambda weight: PartitionSpec(*map(mesh_axes.get, axes_of(weight))), moe, is_leaf=is_weight
    )
    count = experts // size(*holders)

    def on_one_device(moe: M, routed: Routed) -> Array:
        routed = jax.lax.all_gather(routed, holders, tiled=True)
        shard = ExpertShard(jax.lax.axis_index(holders) * count if holders else 0, count)
        y = _within_headroom(mix, moe, routed, shard, size(*holders)).astype(routed.x.dtype)
        return jax.lax.psum(jax.lax.psum_scatter(y, holders, tiled=True), columns)

    by_token = PartitionSpec((*copies, *holders))
    tokens = len(routed.x)
    padding = (0, -tokens % size(*copies, *holders)), (0, 0)
    padded = Routed(
        jnp.pad(routed.x, padding),
        jnp.pad(routed.experts, padding, constant_values=-1),
        jnp.pad(routed.weights, padding),
    )
    y: Array = jax.shard_map(
        on_one_device, mesh=mesh, in_specs=(specs, by_token), out_specs=by_token, check_vma=False
    )(moe, padded)
    return y[:tokens]


def _within_headroom[M](
    mix: Callable[[M, Routed, ExpertShard], Array],
    moe: M,
    routed: Routed,
    shard: ExpertShard,
    shards: int,
) -> Array:
    """Works on arrays that are sized for the usual load, unless this device's experts have more."""
    if shards <= HEADROOM:
        return mix(moe, routed, shard)
    usual = max(routed.experts.size * HEADROOM // shards, 1)
    # Each is recomputed, or the branch that is taken would fill the other's residuals with zeros.
    bounded, whole = (
        jax.checkpoint(functools.partial(_mix_rows, mix, shard.size, rows))
        for rows in (usual, None)
    )
    fits = shard.holds(routed.experts).sum() <= usual
    y: Array = jax.lax.cond(fits, bounded, whole, moe, routed, shard.first)
    return y


def _mix_rows(
    mix: Callable[..., Array], count: int, rows: int | None, moe: Any, routed: Routed, first: Array
) -> Array:
    return mix(moe, routed, ExpertShard(first, count, rows))
