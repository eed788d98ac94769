"""The paged gated delta rule: one kernel convolves, and another applies the rule.

A page is read as float32s, whatever its type: the convolution's last inputs, and then the states.
Programs loop over the work that the step has, so a launch does not grow with idle sequences.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from jaxtyping import Array

from maxtext_vllm.backends.gpu.attention_plan import spread
from maxtext_vllm.backends.gpu.device import Gpu, Launch, tile_size
from maxtext_vllm.backends.gpu.kernels.tools import below, load_rows, softplus
from maxtext_vllm.backends.paged import KVPages
from maxtext_vllm.backends.recurrence import (
    UNIT_EPSILON,
    DeltaProjections,
    DeltaWeights,
    StatePages,
)
from maxtext_vllm.backends.xla.recurrence import state_by_head, state_size
from maxtext_vllm.model.architecture import DeltaNetConfig
from maxtext_vllm.model.batch import ForwardBatch
from maxtext_vllm.utils.integers import cdiv, next_power_of_2

_SHORT_STEP = 32  # Up to so many tokens, all go one at a time, which saves a launch.
_PROGRAMS = 16  # For each multiprocessor.
_CHUNK = tl.constexpr(16)  # Longer ones spill registers, and take more instructions for each token.
_CHUNK_BITS = tl.constexpr(4)


@dataclasses.dataclass(frozen=True)
class _Rule:
    key_heads: int
    value_heads: int
    key_dim: int
    padded_key_dim: int
    value_dim: int
    columns: int  # Of a state, which one program keeps in registers.
    channels: int
    joined: int  # The columns of both projections.
    run: int  # So many channels are neighbours there too.
    tile_channels: int
    tile_tokens: int
    older: int  # Taps.
    page: int  # Its float32s.
    epsilon: float
    query_scale: float
    precision: str
    by_row: bool
    decay_floor: float  # 0 for none.
    chunked: bool = False


class _Sequences(NamedTuple):
    """Where each sequence's tokens start, and its pages. A `source` of -1 is a state of zeros."""

    starts: Any
    source: Any
    target: Any


@dataclasses.dataclass(frozen=True)
class GpuRecurrence:
    page_size: int
    gpu: Gpu
    name = "the Triton kernel"
    borrows_pages = True

    def page(self, config: DeltaNetConfig, dtype: jnp.dtype) -> KVPages:
        return KVPages(jax.ShapeDtypeStruct((state_size(config),), jnp.float32))

    def fits(self, config: DeltaNetConfig, page: KVPages) -> bool:
        size = math.prod(page.keys.shape) * page.keys.dtype.itemsize
        return size % 4 == 0 and size >= 4 * state_size(config)

    def by_head(self, config: DeltaNetConfig, page: KVPages) -> list[np.ndarray]:
        return state_by_head(config, page.keys)

    def __call__(
        self,
        config: DeltaNetConfig,
        projections: DeltaProjections,
        weights: DeltaWeights,
        cache: KVPages,
        batch: ForwardBatch,
    ) -> tuple[Array, KVPages]:
        c = _constants(config, cache.keys, projections.qkvz.dtype)
        tokens = len(projections.qkvz)
        pages = StatePages.of(batch, self.page_size)
        counts = jnp.diff(batch.query_start_loc)
        source = jnp.where(pages.continues, pages.source, -1)
        sequences = _Sequences(batch.query_start_loc, source, pages.target)

        most_tiles = tokens // c.tile_tokens + len(counts)
        tiles = spread(cdiv(counts, c.tile_tokens), most_tiles)
        launch = self._launch(most_tiles * cdiv(c.channels, c.tile_channels))
        # If these are the slices of one product, XLA makes no copy.
        joined = jnp.concatenate(projections, axis=1)
        operands = tiles, sequences, joined, weights.taps
        result = jax.ShapeDtypeStruct((tokens, c.channels), jnp.float32)
        mixed, pool = self.gpu.run(convolve, c, launch, operands, (cache.keys,), (result,))

        def run(c: _Rule, selected: Array, updated: Any, results: Any = ()) -> tuple[Array, ...]:
            owners, _, total = spread(selected.astype(jnp.int32), len(counts))
            each = c.value_heads * cdiv(c.value_dim, c.columns)
            launch = self._launch(len(counts) * each)
            gates = joined, weights.log_rates, weights.step_bias
            operands = owners, total, sequences, mixed, gates
            return self.gpu.run(delta_rule, c, launch, operands, updated, results)

        result = jax.ShapeDtypeStruct((tokens, c.value_heads, c.value_dim), jnp.float32)
        # The chunked form would need a matrix of decays for each row of the state.
        short = tokens <= _SHORT_STEP or config.decays_by_row
        output, pool = run(c, counts > 0 if short else counts == 1, (pool,), (result,))
        if not short:
            pool, output = run(dataclasses.replace(c, chunked=True), counts > 1, (pool, output))
        return output, cache._replace(keys=pool)

    def _launch(self, items: int) -> Launch:
        return Launch(min(items, _PROGRAMS * self.gpu.multiprocessors))


def _constants(config: DeltaNetConfig, pool: Array, dtype: jnp.dtype) -> _Rule:
    older = config.conv_width - 1
    return _Rule(
        config.key_heads,
        config.value_heads,
        config.key_dim,
        tile_size(config.key_dim),
        config.value_dim,
        columns=min(tile_size(config.value_dim), 32),
        channels=config.channels,
        joined=config.channels + config.value_heads * (config.value_dim + 1 + config.decays),
        run=math.gcd(config.key_dim, config.value_dim, 16),
        tile_channels=min(tile_size(config.channels), 512),
        tile_tokens=max(next_power_of_2(older), 4),
        older=older,
        page=math.prod(pool.shape[1:]) * pool.dtype.itemsize // 4,
        epsilon=UNIT_EPSILON,
        query_scale=config.key_dim**-0.5,
        # Whole float32s do not use the tensor cores, and 16-bit models can spare the last bits.
        precision="ieee" if dtype == jnp.float32 else "tf32",
        by_row=config.decays_by_row,
        decay_floor=config.decay_floor or 0.0,
    )


@triton.jit
def convolve(
    tiles: tl.tuple,
    sequences: _Sequences,
    joined: tl.tensor,
    taps: tl.tensor,
    pool: tl.tensor,
    mixed: tl.tensor,
    c: tl.constexpr,
) -> None:
    """Only a sequence's first tile reads its last inputs, so that tile also replaces them."""
    owners, indices, total = tiles
    blocks: tl.constexpr = (c.channels + c.tile_channels - 1) // c.tile_channels
    for item in range(tl.program_id(0), tl.load(total) * blocks, tl.num_programs(0)):
        first, count, source, target = _open(sequences, tl.load(owners + item // blocks), pool, c)
        tile = tl.load(indices + item // blocks)
        channels = item % blocks * c.tile_channels + tl.arange(0, c.tile_channels)[None, :]
        in_width = below(channels, c.channels, c.tile_channels)
        rows = tl.arange(0, c.tile_tokens)[:, None]
        offsets = tile * c.tile_tokens + rows
        real = (offsets < count) & in_width
        own = joined + first * c.joined + _columns(channels, c)
        has_past = tl.load(sequences.source + tl.load(owners + item // blocks)) >= 0
        sums = tl.zeros((c.tile_tokens, c.tile_channels), tl.float32)
        for tap in tl.static_range(c.older + 1):
            x = _inputs(own, source + channels, has_past, offsets + tap - c.older, real, c)
            sums += x * tl.load(taps + tap * c.channels + channels, in_width, 0.0).to(tl.float32)
        tl.store(mixed + (first + offsets) * c.channels + channels, sums * tl.sigmoid(sums), real)
        if tile == 0:
            kept = (rows < c.older) & in_width
            last = _inputs(own, source + channels, has_past, count - c.older + rows, kept, c)
            tl.debug_barrier()  # The target may be the source, which other threads are reading.
            tl.store(target + rows * c.channels + channels, last, kept)


@triton.jit
def _columns(channels: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """Returns where the convolution's channels lie in `DeltaProjections.qkvz`."""
    keys: tl.constexpr = c.key_heads * c.key_dim
    values: tl.constexpr = c.value_heads // c.key_heads * c.value_dim
    stride: tl.constexpr = 2 * (c.key_dim + values)
    of_keys = channels % keys // c.key_dim * stride + channels // keys * c.key_dim
    rest = channels - 2 * keys
    of_values = rest // values * stride + 2 * c.key_dim + rest % values
    columns = tl.where(rest < 0, of_keys + channels % c.key_dim, of_values)
    return tl.max_contiguous(tl.multiple_of(columns, [1, c.run]), [1, c.run])


@triton.jit
def _open(
    sequences: _Sequences, index: tl.tensor, pool: tl.tensor, c: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns a sequence's first token, its count of them, and where its two pages start."""
    first = tl.load(sequences.starts + index)
    floats = pool.to(tl.pointer_type(tl.float32))
    source = floats + tl.load(sequences.source + index).to(tl.int64) * c.page
    target = floats + tl.load(sequences.target + index).to(tl.int64) * c.page
    return first.to(tl.int64), tl.load(sequences.starts + index + 1) - first, source, target


@triton.jit
def _inputs(
    own: tl.tensor,
    past: tl.tensor,
    has_past: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    c: tl.constexpr,
) -> tl.tensor:
    """Loads the convolution's inputs at `offsets` from the first new token."""
    new = tl.load(own + offsets * c.joined, mask & (offsets >= 0), 0.0)
    old = tl.load(past + (offsets + c.older) * c.channels, mask & (offsets < 0) & has_past, 0.0)
    return new.to(tl.float32) + old


@triton.jit
def delta_rule(
    owners: tl.tensor,
    total: tl.tensor,
    sequences: _Sequences,
    mixed: tl.tensor,
    gates: tl.tuple,
    pool: tl.tensor,
    output: tl.tensor,
    c: tl.constexpr,
) -> None:
    """An item is some columns of one head's state, through all of one sequence's new tokens."""
    parts: tl.constexpr = (c.value_dim + c.columns - 1) // c.columns
    each: tl.constexpr = c.value_heads * parts
    size: tl.constexpr = _CHUNK if c.chunked else 1
    items = tl.load(total) * each
    for item in tl.range(tl.program_id(0), items, tl.num_programs(0), disable_licm=True):
        index = tl.load(owners + item // each)
        first, count, source, target = _open(sequences, index, pool, c)
        head = item % each // parts
        rows = tl.arange(0, c.padded_key_dim)[:, None]
        columns = item % parts * c.columns + tl.arange(0, c.columns)[None, :]
        in_width = below(columns, c.value_dim, c.columns)
        real = below(rows, c.key_dim, c.padded_key_dim) & in_width
        places = c.older * c.channels + (head * c.key_dim + rows) * c.value_dim + columns
        state = tl.load(source + places, real & (tl.load(sequences.source + index) >= 0), 0.0)
        key_start = head // (c.value_heads // c.key_heads) * c.key_dim
        values = head * c.value_dim + columns
        for start in tl.range(0, count, size, disable_licm=True):
            offsets = start + tl.arange(0, size)
            present = offsets < count
            tokens = first + offsets
            row = mixed + tokens * c.channels
            q = _unit(row + key_start, present, c) * c.query_scale
            k = _unit(row + c.key_heads * c.key_dim + key_start, present, c)
            mask = present[:, None] & in_width
            v = tl.load(row[:, None] + 2 * c.key_heads * c.key_dim + values, mask, 0.0)
            beta, log_decay = _gates(gates, tokens, head, present, c)
            if c.chunked:
                state, answers = _one_chunk(state, q, k, v, beta, log_decay, c.precision)
            else:
                state *= tl.exp(log_decay).T if c.by_row else tl.exp(log_decay)[:, None]
                state += k.T * (beta[:, None] * (v - tl.sum(k.T * state, 0)[None, :]))
                answers = tl.sum(q.T * state, 0)[None, :]
            width: tl.constexpr = c.value_heads * c.value_dim
            tl.store(output + tokens[:, None] * width + values, answers, mask)
        tl.store(target + places, state, real)


@triton.jit
def _unit(starts: tl.tensor, present: tl.tensor, c: tl.constexpr) -> tl.tensor:
    x = load_rows(starts, present, c.key_dim, c.padded_key_dim)
    return x * tl.rsqrt(tl.sum(x * x, 1) + c.epsilon)[:, None]


@triton.jit
def _gates(
    gates: tl.tuple, tokens: tl.tensor, head: tl.tensor, present: tl.tensor, c: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns each token's `beta` and `log_decay`, which are 0 for those that are not present."""
    joined, log_rates, step_bias = gates
    group: tl.constexpr = c.value_heads // c.key_heads
    decays: tl.constexpr = c.key_dim if c.by_row else 1
    first = head // group * group
    places = joined + (tokens + 1) * c.joined - (c.value_heads - first) * (1 + decays)
    beta = tl.sigmoid(tl.load(places + head - first, present, 0.0).to(tl.float32))
    places += group + (head - first) * decays
    if c.by_row:
        rows = tl.arange(0, c.padded_key_dim)[None, :]
        bias = tl.load(step_bias + head * decays + rows, rows < c.key_dim, 0.0)
        logits = load_rows(places, present, c.key_dim, c.padded_key_dim).to(tl.float32) + bias
        real = present[:, None]
    else:
        logits = tl.load(places, present, 0.0).to(tl.float32) + tl.load(step_bias + head)
        real = present
    rate = tl.exp(tl.load(log_rates + head))
    if c.decay_floor != 0:
        log_decay = c.decay_floor * tl.sigmoid(rate * logits)
    else:
        log_decay = -rate * softplus(logits)
    return tl.where(present, beta, 0.0), tl.where(real, log_decay, 0.0)


@triton.jit
def _one_chunk(
    state: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    beta: tl.tensor,
    log_decay: tl.tensor,
    precision: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Follows `one_chunk` of backends/recurrence.py, which explains it."""
    rows = tl.arange(0, _CHUNK)[:, None]
    columns = tl.arange(0, _CHUNK)[None, :]
    between = tl.cumsum(tl.where(rows > columns, log_decay[:, None], 0.0), 0)
    decays = tl.where(rows >= columns, tl.exp(between), 0.0)
    from_start = tl.exp(tl.cumsum(log_decay, 0))[:, None]

    overlaps = beta[:, None] * decays * tl.dot(k, k.T, input_precision=precision)
    overlaps = tl.where(rows > columns, overlaps, 0.0)
    inverse = tl.where(rows == columns, 1.0, tl.where(rows >> 1 == columns >> 1, -overlaps, 0.0))
    for level in tl.static_range(1, _CHUNK_BITS):
        corner = tl.where((rows >> level) ^ (columns >> level) == 1, overlaps, 0.0)
        left = tl.dot(inverse, corner, input_precision=precision)
        inverse -= tl.dot(left, inverse, input_precision=precision)
    errors = v - from_start * tl.dot(k, state, input_precision=precision)
    writes = tl.dot(inverse, beta[:, None] * errors, input_precision=precision)

    answers = from_start * tl.dot(q, state, input_precision=precision)
    reads = decays * tl.dot(q, k.T, input_precision=precision)
    answers = tl.dot(reads, writes, answers, input_precision=precision)
    to_end = tl.sum(tl.where(rows == _CHUNK - 1, decays, 0.0), 0)[:, None]
    kept = tl.exp(tl.sum(log_decay)) * state
    return tl.dot((to_end * k).T, writes, kept, input_precision=precision), answers
