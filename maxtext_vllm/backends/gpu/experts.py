"""A MoE layer's experts in two launches, which gather, gate and weigh as they multiply."""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from maxtext_vllm.backends.gpu import terms
from maxtext_vllm.backends.gpu.device import Gpu
from maxtext_vllm.backends.gpu.kernels.product import Finish, Rows
from maxtext_vllm.backends.gpu.products import Matrices, by_group, matrices_of
from maxtext_vllm.backends.xla.elementwise import sum_of_terms
from maxtext_vllm.backends.xla.experts import ExpertShard, ExpertWeights, Routed
from maxtext_vllm.model.architecture import MoeConfig

UNSORTED_TOKENS = 32  # Up to so many tokens are one tile, and their pairs need no sort.

_FEW_ROWS = 4096  # Up to so many, a sort compares every pair. More are compared within runs.
_RUN = 256


def readable(weights: ExpertWeights) -> tuple[Matrices, Matrices] | None:
    """Returns the two matrices, if the kernel reads both."""
    first, second = map(matrices_of, (weights.gate_and_up, weights.down))
    return None if first is None or second is None else (first, second)


def mix(
    gpu: Gpu,
    config: MoeConfig,
    weights: ExpertWeights,
    routed: Routed,
    shard: ExpertShard,
    num_tokens: Array | None,
) -> Float[Array, "tokens embed"]:
    """Computes what the plain `mix` does, for weights that are `readable`."""
    matrices = readable(weights)
    assert matrices is not None
    x, experts, routing_weights = routed
    if len(x) <= UNSORTED_TOKENS:
        first, live = (
            jnp.int32(n) for n in (shard.first, len(x) if num_tokens is None else num_tokens)
        )
        rows = Rows(experts.size, experts=experts, first_expert=first, num_tokens=live)
    else:
        order, _, sizes = sort_by_group(shard.groups(experts, num_tokens), shard.size)
        rows = Rows(experts.size, sizes, order)
    early = config.apply_router_weight_on_input
    multiply = functools.partial(by_group, gpu, rows=rows, top_k=config.top_k)
    hidden = multiply(
        x,
        matrices[0],
        finish=Finish(routing_weights if early else None, *weights.biases),
        activation=config.expert.activation,
        pairs_per_input=config.top_k,
    )
    finish = Finish(None if early else routing_weights)
    y = multiply(hidden, matrices[1], finish=finish, fills=rows.order is None)
    y = y.reshape(*experts.shape, -1)
    if rows.order is not None:  # The other pairs were never written.
        y = jnp.where(shard.serves(experts, num_tokens)[..., None], y, 0)
        return sum_of_terms(y, x.dtype)
    return terms.summed(y, x.dtype)


def sort_by_group(groups: Int[Array, " rows"], count: int) -> tuple[Array, Array, Array]:
    """Sorts rows by group by counting, which takes fewer launches than a sort."""
    rows = jnp.arange(len(groups))
    if len(groups) <= _FEW_ROWS:
        keys = groups * len(groups) + rows
        places = (keys < keys[:, None]).sum(axis=1)
        order = jnp.where(places == rows[:, None], rows, 0).sum(axis=1)
        return order, places, (groups == jnp.arange(count)[:, None]).sum(axis=1)
    runs = jnp.pad(groups, (0, -len(groups) % _RUN), constant_values=count).reshape(-1, _RUN)
    earlier = jnp.tri(_RUN, k=-1, dtype=bool)
    ranks = ((runs[:, :, None] == runs[:, None, :]) & earlier).sum(axis=2)
    sizes = (runs == jnp.arange(count + 1)[:, None, None]).sum(axis=2)
    starts = jnp.cumsum(sizes).reshape(sizes.shape) - sizes  # By group, and within it by run.
    places = starts[groups, rows // _RUN] + ranks.ravel()[: len(groups)]
    order = jnp.zeros_like(places).at[places].set(rows, unique_indices=True)
    return order, places, sizes[:-1].sum(axis=1)
