"""Routing, and the experts' weighted sum. No token is dropped, and only chosen experts run."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from maxtext_vllm.backends.residuals import saved
from maxtext_vllm.backends.xla.elementwise import gated
from maxtext_vllm.lora.method import arrays_for_rows
from maxtext_vllm.model.architecture import MoeConfig
from maxtext_vllm.quant.base import ServingMatrix

_SCORING: dict[str, Callable[[Array], Array]] = {
    "softmax": jax.nn.softmax,
    "sigmoid": jax.nn.sigmoid,
    "sqrtsoftplus": lambda logits: jnp.sqrt(jnp.maximum(jax.nn.softplus(logits), 1e-36)),
}


class Routing(NamedTuple):
    weights: Float[Array, "tokens top_k"]
    experts: Int[Array, "tokens top_k"]


class Routed(NamedTuple):
    """Tokens, and where the router sends them. An expert of -1 is none."""

    x: Float[Array, "tokens embed"]
    experts: Int[Array, "tokens top_k"]
    weights: Float[Array, "tokens top_k"]


class ExpertShard(NamedTuple):
    """The experts that a device holds. If `rows` is given, no more tokens than that go to them."""

    first: Array | int
    size: int
    rows: int | None = None

    def holds(self, experts: Array) -> Array:
        return (experts >= self.first) & (experts < self.first + self.size)

    def serves(self, experts: Array, num_tokens: Array | None) -> Bool[Array, "tokens top_k"]:
        """Returns which choices are of these experts, by tokens that are not padding."""
        if num_tokens is None:
            return self.holds(experts)
        return self.holds(experts) & (jnp.arange(len(experts))[:, None] < num_tokens)

    def groups(self, experts: Array, num_tokens: Array | None) -> Int[Array, " pairs"]:
        """Returns each choice's expert within the shard, or `size` if it is not served."""
        return jnp.where(self.serves(experts, num_tokens), experts - self.first, self.size).ravel()


class ExpertWeights(NamedTuple):
    """A shard's matrices, as trainable arrays or as they are served, and the first two's biases."""

    gate_and_up: Sequence[Array] | ServingMatrix
    down: Sequence[Array] | ServingMatrix
    biases: Sequence[Float[Array, "experts width"]] = ()


class GroupedProducts(Protocol):
    def sort_by_group(self, groups: Array, count: int) -> tuple[Array, Array, Array]: ...

    def grouped_matmul(self, x: Array, kernels: Array, group_sizes: Array) -> Array: ...


def route(
    config: MoeConfig,
    logits: Float[Array, "tokens experts"],
    bias: Float[Array, " experts"] | None,
    choose: Callable[[Array], Array] = lambda experts: experts,
) -> Routing:
    """Picks each token's experts, and weighs them. `choose` may put others in their place."""
    if config.expert.bias and bias is not None:
        logits += bias
    scores = _SCORING[config.scoring](logits)
    ranking = scores + bias if config.selection_bias and bias is not None else logits
    if config.topk_group < config.groups:
        ranking = _within_best_groups(config, ranking)
    best, chosen = jax.lax.top_k(ranking, config.top_k)
    experts = choose(chosen)
    if config.scoring == "softmax" and config.normalize:  # The other experts cancel out.
        if experts is not chosen:
            best = jnp.take_along_axis(logits, experts, axis=-1)
        return Routing(jax.nn.softmax(best) * config.scale, experts)
    weights = jnp.take_along_axis(scores, experts, axis=-1)
    if config.normalize:
        weights /= weights.sum(-1, keepdims=True) + 1e-20
    return Routing(weights * config.scale, experts)


def _within_best_groups(
    config: MoeConfig, ranking: Float[Array, "tokens experts"]
) -> Float[Array, "tokens experts"]:
    grouped = ranking.reshape(len(ranking), config.groups, -1)
    counted = 2 if config.selection_bias else 1  # A group's best experts give its rank.
    ranks = jax.lax.top_k(grouped, counted)[0].sum(-1)
    _, best = jax.lax.top_k(ranks, config.topk_group)
    kept = (best[..., None] == jnp.arange(config.groups)).any(axis=1)
    return jnp.where(kept[..., None], grouped, -jnp.inf).reshape(ranking.shape)


def mix(
    products: GroupedProducts,
    config: MoeConfig,
    weights: ExpertWeights,
    routed: Routed,
    shard: ExpertShard,
    num_tokens: Array | None,
) -> Float[Array, "tokens embed"]:
    """Returns the weighted sum of the outputs of each token's experts in the shard.

    Padding and the other experts sort last, in no group, and give zeros.
    """
    x, experts, routing_weights = routed
    groups = shard.groups(experts, num_tokens)
    order, places, group_sizes = products.sort_by_group(groups, shard.size)
    order = order[: shard.rows]

    def project(rows: Array, kernels: Sequence[Array] | ServingMatrix, *widths: int) -> list[Array]:
        if isinstance(kernels, ServingMatrix):
            arrays = arrays_for_rows(kernels, order // config.top_k)
            return [*kernels.method.grouped_matmul(rows, arrays, widths, group_sizes)]
        return [saved(products.grouped_matmul(rows, each, group_sizes)) for each in kernels]

    rows = x[order // config.top_k]
    if config.apply_router_weight_on_input:
        rows = (rows * routing_weights.reshape(-1, 1)[order]).astype(x.dtype)
    gate, up = project(rows, weights.gate_and_up, config.expert.width, config.expert.width)
    if weights.biases:
        gate += weights.biases[0][groups[order]]
        up += weights.biases[1][groups[order]]
    hidden = gated(config.expert.activation, gate, up).astype(x.dtype)
    (y,) = project(hidden, weights.down, x.shape[-1])
    y = y.at[places].get(mode="fill", fill_value=0) if shard.rows else y[places]
    outputs = y.reshape(*experts.shape, -1)
    if not config.apply_router_weight_on_input:
        outputs *= routing_weights[..., None]
    return outputs.sum(axis=1)
