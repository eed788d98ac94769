"""Flash attention over prefix trees.

tokamax's backward pass visits every block below the diagonal, which in a packed row is mostly other
sequences. Here a program owns a block of queries, or of keys, and is given a list of the blocks on
the other side that it can meet. Softmax is in base 2.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Bool

from maxtext_vllm.backends.gpu.device import LEAST_SIDE, Gpu, Launch, tile_size
from maxtext_vllm.backends.gpu.kernels.tools import LOG2_E, MASKED, dot, load_rows, store_rows, tanh
from maxtext_vllm.backends.paged import is_local
from maxtext_vllm.backends.tree_attention import Reach
from maxtext_vllm.model.architecture import AttentionConfig

_STAGES = 2
_MOST_OWNED = 128 * 256  # Numbers of q and v in a program's own block, which its registers hold.


@dataclasses.dataclass(frozen=True)
class _Sizes:
    """`own` tokens belong to a program, and it visits `other` at a time."""

    heads: int
    kv_heads: int
    dim: int
    padded_dim: int
    value_dim: int
    padded_value_dim: int
    own: int
    other: int
    scale: float
    soft_cap: float
    is_local: bool


class _Plan(NamedTuple):
    """How many blocks each owned block meets, and which. Tokens are counted through all rows."""

    length: Any
    counts: Any
    visits: Any
    reach: Any


@dataclasses.dataclass(frozen=True)
class GpuTreeAttention:
    gpu: Gpu

    def forward(
        self, config: AttentionConfig, reach: Reach, q: Array, k: Array, v: Array
    ) -> tuple[Array, Array]:
        c = self._sizes(config, q, v)
        blocks = _blocks_that_meet(reach, c.own, c.other)
        results = _by_head(q, c.value_dim), jax.ShapeDtypeStruct(q.shape[:3], jnp.float32)
        out, log_total = self._launch(tree_attention, c, blocks, reach, (q, k, v), results)
        return out, log_total

    def backward(
        self,
        config: AttentionConfig,
        reach: Reach,
        q: Array,
        k: Array,
        v: Array,
        cotangent: Array,
        log_total: Array,
        overlap: Array,
    ) -> tuple[Array, Array, Array]:
        c = self._sizes(config, q, v)
        operands = q, k, v, cotangent, log_total, overlap
        blocks = _blocks_that_meet(reach, c.own, c.other)
        (dq,) = self._launch(tree_attention_dq, c, blocks, reach, operands, (q,))
        blocks = _blocks_that_meet(reach, c.other, c.own).mT
        results = q, _by_head(q, c.value_dim)
        dk, dv = self._launch(tree_attention_dkv, c, blocks, reach, operands, results)
        return dq, dk, dv

    def _sizes(self, config: AttentionConfig, q: Array, v: Array) -> _Sizes:
        _, length, heads, dim = q.shape
        _, _, kv_heads, value_dim = v.shape
        width = tile_size(dim) + tile_size(value_dim)
        own = math.gcd(length, 128 if q.dtype.itemsize == 2 else 32)
        while own > LEAST_SIDE and (
            own * width > _MOST_OWNED
            or (own + (_STAGES + 1) * own // 2) * width * q.dtype.itemsize > self.gpu.shared_memory
        ):
            own //= 2
        dims = dim, tile_size(dim), value_dim, tile_size(value_dim)
        scaling = float(config.query_scale), float(config.soft_cap or 0)
        return _Sizes(
            heads, kv_heads, *dims, own, max(own // 2, LEAST_SIDE), *scaling, is_local(config)
        )

    def _launch(
        self, kernel: Any, c: _Sizes, blocks: Array, reach: Reach, operands: Any, results: Any
    ) -> tuple[Array, ...]:
        """Runs a program for each head of each owned block."""
        rows, owned, others = blocks.shape
        counts = blocks.cumsum(axis=2, dtype=jnp.int32)
        visits = (counts[:, :, None, :] <= jnp.arange(others)[:, None]).sum(axis=3)
        plan = _Plan(owned * c.own, counts[..., -1], visits, reach)
        warps = 8 if c.own * c.padded_dim >= 128 * 128 else 4
        launch = Launch(rows * owned * c.heads, warps, _STAGES)
        return self.gpu.run(kernel, c, launch, (plan, *operands), results=results)


def _by_head(q: Array, width: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*q.shape[:3], width), q.dtype)


def _blocks_that_meet(
    reach: Reach, queries: int, keys: int
) -> Bool[Array, "batch query_blocks key_blocks"]:
    """Returns false for the pairs of blocks in which no query can see a key."""
    rows, length = reach.ends.shape
    first_query = jnp.arange(0, length, queries)[:, None]
    ends, newest = (x.reshape(rows, 1, -1, keys).max(axis=3) for x in reach[:2])
    oldest = reach.oldest.reshape(rows, -1, 1, queries).min(axis=3)
    earlier = jnp.arange(0, length, keys) < first_query + queries
    return earlier & (first_query < ends) & (newest >= oldest)


@triton.jit
def tree_attention(
    plan: _Plan,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    c: tl.constexpr,
) -> None:
    own, count = _owned(plan, c)
    queries = _read(q, _places(own, c), c.dim, c.padded_dim)
    peak = tl.full((c.own,), MASKED, tl.float32)
    total = tl.full((c.own,), 1, tl.float32)  # It fades to 0 when the query sees a key.
    weighted = tl.zeros((c.own, c.padded_value_dim), tl.float32)
    for visit in range(count):
        others = _visited(plan, visit, c)
        keys, values = _keys_and_values(k, v, others, c)
        visible = _visible(plan, own[:, None], others[None, :], c)
        scores, unit = _scores(dot(queries, keys.T), c)
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * unit)
        weights = tl.exp2(scores * unit - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        weighted = dot(weights.to(values.dtype), values, weighted * fade[:, None])
        total = total * fade + tl.sum(weights, 1)
        peak = new_peak
    _write(out, _places(own, c), c.value_dim, weighted * (1 / total)[:, None])
    tl.store(log_totals + _places(own, c), (peak + tl.log2(total)) / LOG2_E)


@triton.jit
def tree_attention_dq(
    plan: _Plan,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    cotangents: tl.tensor,
    log_totals: tl.tensor,
    overlaps: tl.tensor,
    dq: tl.tensor,
    c: tl.constexpr,
) -> None:
    own, count = _owned(plan, c)
    places = _places(own, c)
    queries = _read(q, places, c.dim, c.padded_dim)
    cotangent = _read(cotangents, places, c.value_dim, c.padded_value_dim)
    log_total = tl.load(log_totals + places)[:, None]
    overlap = tl.load(overlaps + places)[:, None]
    gradient = tl.zeros(queries.shape, tl.float32)
    for visit in range(count):
        others = _visited(plan, visit, c)
        keys, values = _keys_and_values(k, v, others, c)
        visible = _visible(plan, own[:, None], others[None, :], c)
        gaps = dot(cotangent, values.T) - overlap
        _, slopes = _gradient(dot(queries, keys.T), visible, log_total, gaps, c)
        gradient = dot(slopes.to(keys.dtype), keys, gradient)
    _write(dq, places, c.dim, gradient * c.scale)


@triton.jit
def tree_attention_dkv(
    plan: _Plan,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    cotangents: tl.tensor,
    log_totals: tl.tensor,
    overlaps: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    c: tl.constexpr,
) -> None:
    own, count = _owned(plan, c)
    keys, values = _keys_and_values(k, v, own, c)
    for_keys = tl.zeros(keys.shape, tl.float32)
    for_values = tl.zeros(values.shape, tl.float32)
    for visit in range(count):
        others = _visited(plan, visit, c)
        places = _places(others, c)
        queries = _read(q, places, c.dim, c.padded_dim)
        cotangent = _read(cotangents, places, c.value_dim, c.padded_value_dim)
        visible = _visible(plan, others[None, :], own[:, None], c)
        gaps = dot(values, cotangent.T) - tl.load(overlaps + places)[None, :]
        log_total = tl.load(log_totals + places)[None, :]
        weights, slopes = _gradient(dot(keys, queries.T), visible, log_total, gaps, c)
        for_keys = dot(slopes.to(keys.dtype), queries, for_keys)
        for_values = dot(weights.to(keys.dtype), cotangent, for_values)
    _write(dk, _places(own, c), c.dim, for_keys * c.scale)
    _write(dv, _places(own, c), c.value_dim, for_values)


@triton.jit
def _owned(plan: _Plan, c: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns this program's tokens, and how many blocks they meet."""
    block = tl.program_id(0) // c.heads
    return block * c.own + tl.arange(0, c.own), tl.load(plan.counts + block)


@triton.jit
def _row_start(plan: _Plan, c: tl.constexpr) -> tl.tensor:
    return tl.program_id(0) // c.heads * c.own // plan.length * plan.length


@triton.jit
def _visited(plan: _Plan, visit: tl.tensor, c: tl.constexpr) -> tl.tensor:
    block = tl.load(plan.visits + tl.program_id(0) // c.heads * (plan.length // c.other) + visit)
    return (_row_start(plan, c) // c.other + block) * c.other + tl.arange(0, c.other)


@triton.jit
def _places(tokens: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """Returns the tokens' places in an array that has one item for each head."""
    return tokens.to(tl.int64) * c.heads + tl.program_id(0) % c.heads


@triton.jit
def _read(x: tl.tensor, places: tl.tensor, size: tl.constexpr, padded: tl.constexpr) -> tl.tensor:
    return load_rows(x + places * size, tl.full(places.shape, True, tl.int1), size, padded)


@triton.jit
def _write(x: tl.tensor, places: tl.tensor, size: tl.constexpr, rows: tl.tensor) -> None:
    store_rows(x + places * size, tl.full(places.shape, True, tl.int1), size, rows)


@triton.jit
def _keys_and_values(
    k: tl.tensor, v: tl.tensor, tokens: tl.tensor, c: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    head = tl.program_id(0) % c.heads // (c.heads // c.kv_heads)
    places = tokens.to(tl.int64) * c.kv_heads + head
    return _read(k, places, c.dim, c.padded_dim), _read(v, places, c.value_dim, c.padded_value_dim)


@triton.jit
def _visible(plan: _Plan, queries: tl.tensor, keys: tl.tensor, c: tl.constexpr) -> tl.tensor:
    reach = tl.maximum(tl.load(plan.reach.ends + keys) + _row_start(plan, c) - keys, 0)
    visible = (queries - keys).to(tl.uint32) < reach.to(tl.uint32)  # An earlier query wraps round.
    if c.is_local:
        visible &= tl.load(plan.reach.positions + keys) >= tl.load(plan.reach.oldest + queries)
    return visible


@triton.jit
def _scores(products: tl.tensor, c: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the scores less a factor, which costs nothing where a peak is taken away."""
    if c.soft_cap > 0:
        products = tanh(products * (c.scale / c.soft_cap))
    return products, tl.full((), (c.soft_cap if c.soft_cap > 0 else c.scale) * LOG2_E, tl.float32)


@triton.jit
def _gradient(
    products: tl.tensor, visible: tl.tensor, log_total: tl.tensor, gaps: tl.tensor, c: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the softmax's weights, and the gradient of the scaled products."""
    scores, unit = _scores(products, c)
    weights = tl.where(visible, tl.exp2(scores * unit - log_total * LOG2_E), 0.0)
    slopes = weights * gaps
    if c.soft_cap > 0:
        slopes *= 1 - scores * scores
    return weights, slopes
