"""Picks and weighs a token's experts in one launch, with a warp for each token."""

import dataclasses

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from maxtext_vllm.backends.gpu.device import Gpu, Launch
from maxtext_vllm.backends.gpu.kernels.tools import load_sum, ordered, softplus
from maxtext_vllm.backends.xla.experts import Routing
from maxtext_vllm.model.architecture import MoeConfig
from maxtext_vllm.utils.integers import next_power_of_2

_LOWEST = tl.constexpr(-(2**31))


@dataclasses.dataclass(frozen=True)
class _Router:
    groups: int
    size: int  # Of a group.
    top_k: int
    padded_groups: int
    padded_size: int
    padded_top_k: int
    terms: int
    kept_groups: int
    scoring: str
    logit_bias: bool
    selection_bias: bool
    normalize: bool
    scale: float


def route(gpu: Gpu, config: MoeConfig, logits: Array, bias: Array | None) -> Routing:
    """`logits` may come as `Terms`."""
    groups = config.groups if config.topk_group < config.groups else 1
    size = config.experts // groups
    constants = _Router(
        groups,
        size,
        config.top_k,
        next_power_of_2(groups),
        next_power_of_2(size),
        next_power_of_2(config.top_k),
        terms=logits.size // (len(logits) * config.experts),
        kept_groups=config.topk_group,
        scoring=config.scoring,
        logit_bias=config.expert.bias,
        selection_bias=config.selection_bias,
        normalize=config.normalize,
        scale=float(config.scale),
    )
    shape = len(logits), config.top_k
    results = tuple(jax.ShapeDtypeStruct(shape, dtype) for dtype in (jnp.float32, jnp.int32))
    launch = Launch(len(logits), warps=1)
    return Routing(*gpu.run(top_experts, constants, launch, (logits, bias), results=results))


@triton.jit
def top_experts(
    all_logits: tl.tensor,
    bias: "tl.tensor | None",
    weights: tl.tensor,
    experts: tl.tensor,
    c: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    groups = tl.arange(0, c.padded_groups)[:, None]
    members = tl.arange(0, c.padded_size)[None, :]
    ids = groups * c.size + members
    real = (groups < c.groups) & (members < c.size)
    count: tl.constexpr = c.groups * c.size
    logits = load_sum(all_logits + token * (c.terms * count) + ids, real, c.terms, count)
    logits = tl.where(real, logits, float("-inf"))
    if c.logit_bias:
        logits += tl.load(bias + ids, real, 0.0)
    if c.scoring == "sigmoid":
        scores = tl.sigmoid(logits)
    elif c.scoring == "sqrtsoftplus":
        scores = tl.sqrt(softplus(logits))
    elif c.normalize:
        scores = logits  # The softmax is over the chosen, since the others cancel out.
    else:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    ranking = scores + tl.load(bias + ids, real, 0.0) if c.selection_bias else logits
    keys = tl.where(real, ordered(ranking), _LOWEST)
    if c.groups > 1:
        keys = tl.where(_in_best_groups(ranking, real, c) | ~real, keys, _LOWEST + 1)

    choices = tl.arange(0, c.padded_top_k)
    chosen = tl.zeros_like(choices)
    picked = tl.zeros(choices.shape, tl.float32)
    for choice in tl.static_range(c.top_k):
        best = tl.min(tl.where(keys == tl.max(keys), ids, count))
        is_best = real & (ids == best)
        chosen = tl.where(choices == choice, best, chosen)
        picked = tl.where(choices == choice, tl.sum(tl.where(is_best, scores, 0.0)), picked)
        keys = tl.where(is_best, _LOWEST, keys)
    used = choices < c.top_k
    if c.normalize:
        if c.scoring == "softmax":
            peak = tl.max(tl.where(used, picked, float("-inf")))
            picked = tl.where(used, tl.exp(picked - peak), 0.0)
        picked /= tl.sum(picked) + 1e-20
    tl.store(weights + token * c.top_k + choices, picked * c.scale, used)
    tl.store(experts + token * c.top_k + choices, chosen, used)


@triton.jit
def _in_best_groups(ranking: tl.tensor, real: tl.tensor, c: tl.constexpr) -> tl.tensor:
    members = tl.arange(0, c.padded_size)[None, :]
    ranking = tl.where(real, ranking, float("-inf"))
    ranks = tl.max(ranking, 1)
    if c.selection_bias:  # A group's best two experts give its rank.
        first = tl.min(tl.where(ranking == ranks[:, None], members, c.size), 1)
        ranks += tl.max(tl.where(members == first[:, None], float("-inf"), ranking), 1)
    groups = tl.arange(0, c.padded_groups)
    earlier = groups[None, :] < groups[:, None]
    ahead = (ranks[None, :] > ranks[:, None]) | ((ranks[None, :] == ranks[:, None]) & earlier)
    return (tl.sum(ahead.to(tl.int32), 1) < c.kept_groups)[:, None]
