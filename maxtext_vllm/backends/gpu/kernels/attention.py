"""The two kernels of paged attention: one attends, and one merges what was split.

Softmax is in base 2. attention_plan.py explains tiles, blocks, items and slots.
"""

import dataclasses
import math
from typing import Any

import triton
import triton.language as tl
from jaxtyping import Array

from maxtext_vllm.backends.gpu.attention_plan import Items, Merges, Shape, Tiles, key_segments
from maxtext_vllm.backends.gpu.device import Gpu, Launch, tile_size
from maxtext_vllm.backends.gpu.kernels.tools import LOG2_E, MASKED, dot, load_rows, store_rows, tanh
from maxtext_vllm.backends.paged import KVPages, is_local, token_shape

_MERGED_AT_ONCE = 8192  # Numbers, which one program holds in registers.


@dataclasses.dataclass(frozen=True)
class _Attention:
    heads: int
    kv_heads: int
    group: int
    parts: int
    dim: int  # Of a value, and of a key's first segment.
    padded_dim: int
    rest: int  # Of a latent key.
    padded_rest: int
    page_size: int
    rows: int
    keys: int
    merged_rows: int
    merged_slots: int
    window: int
    chunk: int
    scale: float
    soft_cap: float
    has_plain_blocks: bool  # Which every row sees whole. They have a loop of their own.
    past_only: bool


def _constants(shape: Shape) -> _Attention:
    config = shape.config
    dim, rest, *_ = *(size for _, size in key_segments(config)), 0
    return _Attention(
        config.heads,
        shape.kv_heads,
        shape.group,
        token_shape(config)[0],
        dim,
        tile_size(dim),
        rest,
        tile_size(rest),
        shape.page_size,
        shape.tiling.rows,
        shape.tiling.keys,
        shape.merged_rows,
        merged_slots=max(_MERGED_AT_ONCE // (shape.merged_rows * tile_size(dim)), 1),
        window=config.window or 0,
        chunk=config.chunk or 0,
        scale=config.query_scale * math.log2(math.e),
        soft_cap=(config.soft_cap or 0) * math.log2(math.e),
        has_plain_blocks=shape.tiling.rows >= 64 and not is_local(config),
        past_only=shape.past_only,
    )


def attend(
    gpu: Gpu,
    shape: Shape,
    programs: int,
    inputs: tuple[Items, Array, Array | None, Array, Array | None, KVPages],
    output: Any,
    results: tuple[Any, Any, Any],
) -> tuple[Any, Array, Array]:
    """Returns the output, the partial results and their log sums."""
    items, q, sinks, tables, last_visible, cache = inputs
    operands = items, q, sinks, tables, tables.shape[1], last_visible, cache.keys, cache.scales
    launch = Launch(programs, shape.tiling.warps, shape.tiling.stages)
    updated, fresh = ((), results) if output is None else ((output,), results[1:])
    arrays = gpu.run(paged_attention, _constants(shape), launch, operands, updated, fresh)
    first, second, third = arrays
    return (first, second, third) if output is None else (third, first, second)


def merge(
    gpu: Gpu, shape: Shape, programs: int, inputs: tuple[Merges, Array, Array], output: Any
) -> Any:
    return gpu.run(merge_splits, _constants(shape), Launch(programs), inputs, (output,))[0]


@triton.jit
def paged_attention(
    items: Items,
    q: tl.tensor,
    sinks: "tl.tensor | None",
    tables: tl.tensor,
    table_width: tl.tensor,
    last_visible: "tl.tensor | None",
    cache: tl.tensor,
    scales: "tl.tensor | None",
    output: "tl.tensor | tl.tuple",
    partials: tl.tensor,
    log_sums: tl.tensor,
    c: tl.constexpr,
) -> None:
    """Attends for every nth item, last first: in a long prompt the last cost the most."""
    head = tl.program_id(0) % c.kv_heads
    count = tl.load(items.total)
    stride = tl.num_programs(0) // c.kv_heads
    for done in tl.range(tl.program_id(0) // c.kv_heads, count, stride, disable_licm=True):
        item = count - 1 - done
        rows = tl.arange(0, c.rows)
        real, tokens, heads, q_rows = _locate(items.tiles, item, head, rows, c)
        # These loads come first, so that they wait for memory together.
        first_block = tl.load(items.first_block + item)
        end_block = tl.load(items.end_block + item)
        slot = tl.load(items.slot + item)
        table = tables + tl.load(items.tiles.sequence + item) * table_width
        context = tl.load(items.tiles.context + item)
        first_row = tl.load(items.tiles.first_row + item)
        last_row = tl.minimum(first_row + c.rows, tl.load(items.tiles.num_rows + item)) - 1
        advance: tl.constexpr = 0 if c.past_only else 1
        first_query = context + first_row // c.group * advance
        last_query = context + last_row // c.group * advance
        own = context + tokens * advance
        first_key = _first_visible(first_query, c)
        if last_visible is None:
            seen_by_all = first_query
            reach = own, first_key, last_query, own
        else:
            by_position = last_visible + tl.load(items.tiles.first_token + item) - context
            seen_by_all = tl.load(by_position + first_query)
            ends = tl.load(by_position + tl.minimum(own, last_query))
            reach = own, first_key, tl.load(by_position + last_query), ends
        starts = q + q_rows * (c.dim + c.rest)
        queries = load_rows(starts, real, c.dim, c.padded_dim)
        rest = load_rows(starts + c.dim, real, c.rest, c.padded_rest) if c.rest > 0 else queries
        operands = queries, rest, table, cache, scales, head

        # A sink is a first key with no value. With none, that key's weight decays to nothing.
        peak = tl.full((c.rows,), MASKED, tl.float32)
        if sinks is not None:
            sink = tl.load(sinks + heads) * LOG2_E
            peak = tl.where(tl.load(items.split + item) == 0, sink, peak)
        total = tl.full((c.rows,), 1, tl.float32)
        state = peak, total, tl.zeros((c.rows, c.padded_dim), tl.float32)
        if c.has_plain_blocks:
            end_plain = tl.minimum((seen_by_all + 1) // c.keys, end_block)
            for block in range(first_block, end_plain):
                state = _absorb(state, operands, block, None, c)
            first_block = tl.maximum(first_block, end_plain)
        for block in range(first_block, end_block):
            state = _absorb(state, operands, block, reach, c)

        peak, total, weighted = state
        weighted *= (1 / total)[:, None]
        if slot < 0:
            _finish(output, q_rows, real, weighted, peak + tl.log2(total), c)
        else:
            places = (slot * c.kv_heads + head) * c.rows + rows
            store_rows(partials + places * c.dim, real, c.dim, weighted)
            tl.store(log_sums + places, peak + tl.log2(total))


@triton.jit
def _absorb(
    state: tl.tuple, operands: tl.tuple, block: tl.tensor, reach: "tl.tuple | None", c: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds a block of keys to each row's peak, total and weighted sum of values.

    `reach` has the rows' positions, the first and last keys that any of them sees, and each one's
    last key.
    """
    queries, rest, table, cache, scales, head = operands
    lanes = tl.arange(0, c.keys)
    positions = block * c.keys + lanes
    if reach is not None:
        oldest = _first_visible(reach[0][:, None], c)
        visible = (positions[None, :] <= reach[3][:, None]) & (positions[None, :] >= oldest)
        # Other slots may hold NaN, so a key that no row sees is read from one that some do.
        positions = tl.minimum(tl.maximum(positions, reach[1]), reach[2])
    columns = (positions.to(tl.uint32) // c.page_size).to(tl.int32)
    offsets = (positions.to(tl.uint32) % c.page_size).to(tl.int32)
    if c.page_size % c.keys == 0:
        columns = block // (c.page_size // c.keys)
    elif reach is None and c.keys % c.page_size == 0:  # Then most of an address never changes.
        columns = block * (c.keys // c.page_size) + lanes // c.page_size
        offsets = lanes % c.page_size
    token_rows: tl.constexpr = c.parts * c.kv_heads
    to_value: tl.constexpr = token_rows - c.kv_heads
    pages, in_page = tl.load(table + columns).to(tl.int64), offsets * token_rows + head
    key_rows = pages * (c.page_size * token_rows) + in_page
    everyone = tl.full((c.keys,), True, tl.int1)
    size: tl.constexpr = c.dim + c.rest
    starts = cache + in_page * size + pages * (c.page_size * token_rows * size)
    keys = _widened(load_rows(starts, everyone, c.dim, c.padded_dim), queries.dtype)
    scores = dot(queries, keys.T)
    if c.rest > 0:
        rests = _widened(load_rows(starts + c.dim, everyone, c.rest, c.padded_rest), queries.dtype)
        scores = dot(rest, rests.T, scores)
    if scales is not None:
        scores *= tl.load(scales + key_rows)[None, :]
    scale: tl.constexpr = c.soft_cap if c.soft_cap > 0 else c.scale
    if c.soft_cap > 0:
        scores = tanh(scores * (c.scale / c.soft_cap))
    if reach is not None:
        scores = tl.where(visible, scores, float("-inf"))

    peak, total, weighted = state
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    total = total * decay + tl.sum(weights, 1)
    if scales is not None:  # A latent value shares its key's scale, and so its NaN.
        weights = tl.where(
            weights == 0, 0.0, weights * tl.load(scales + key_rows + to_value)[None, :]
        )
    values = keys
    if c.parts > 1:
        values = load_rows(starts + to_value * size, everyone, c.dim, c.padded_dim)
        values = _widened(values, queries.dtype)
    return new_peak, total, dot(weights.to(queries.dtype), values, weighted * decay[:, None])


@triton.jit
def merge_splits(
    merges: Merges,
    partials: tl.tensor,
    log_sums: tl.tensor,
    output: "tl.tensor | tl.tuple",
    c: tl.constexpr,
) -> None:
    pieces: tl.constexpr = c.rows // c.merged_rows
    first_row = tl.program_id(0) % pieces * c.merged_rows
    head = tl.program_id(0) // pieces % c.kv_heads
    index = tl.program_id(0) // (pieces * c.kv_heads)
    # These loads come before the branch, so that they wait for memory together.
    rows = first_row + tl.arange(0, c.merged_rows)
    real, _, _, output_rows = _locate(merges.tiles, index, head, rows, c)
    first_slot = tl.load(merges.first_slot + index)
    num_slots = tl.load(merges.num_slots + index)
    left = tl.load(merges.tiles.num_rows + index) - tl.load(merges.tiles.first_row + index)
    if (index < tl.load(merges.total)) & (first_row < left):
        columns = tl.arange(0, c.padded_dim)[None, None, :]
        peak = tl.full((c.merged_rows,), MASKED, tl.float32)
        total = tl.zeros_like(peak)
        weighted = tl.zeros((c.merged_rows, c.padded_dim), tl.float32)
        for start in range(0, num_slots, c.merged_slots):
            splits = start + tl.arange(0, c.merged_slots)[:, None]
            places = ((first_slot + splits) * c.kv_heads + head) * c.rows + rows[None, :]
            written = (splits < num_slots) & real[None, :]
            sums = tl.load(log_sums + places, written, float("-inf"))
            mask = written[:, :, None] & (columns < c.dim)
            parts = tl.load(partials + places[:, :, None] * c.dim + columns, mask, 0.0)
            new_peak = tl.maximum(peak, tl.max(sums, 0))
            weights = tl.exp2(sums - new_peak[None, :])
            decay = tl.exp2(peak - new_peak)
            total = total * decay + tl.sum(weights, 0)
            weighted = weighted * decay[:, None] + tl.sum(weights[:, :, None] * parts, 0)
            peak = new_peak
        _finish(output, output_rows, real, weighted / total[:, None], peak + tl.log2(total), c)


@triton.jit
def _finish(
    output: "tl.tensor | tl.tuple",
    rows: tl.tensor,
    real: tl.tensor,
    values: tl.tensor,
    log_sums: tl.tensor,
    c: tl.constexpr,
) -> None:
    if c.past_only:
        store_rows(output[0] + rows * c.dim, real, c.dim, values)
        tl.store(output[1] + rows, log_sums, real)
    else:
        store_rows(output + rows * c.dim, real, c.dim, values)


@triton.jit
def _locate(
    tiles: Tiles, index: tl.tensor, head: tl.tensor, rows: tl.tensor, c: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns which rows of a tile exist, their tokens in the chunk, heads and rows of queries."""
    rows += tl.load(tiles.first_row + index)
    tokens = rows // c.group
    heads = head * c.group + rows % c.group
    q_rows = (tl.load(tiles.first_token + index) + tokens).to(tl.int64) * c.heads + heads
    return rows < tl.load(tiles.num_rows + index), tokens, heads, q_rows


@triton.jit
def _first_visible(positions: tl.tensor, c: tl.constexpr) -> tl.tensor:
    if c.chunk > 0:
        first = positions - positions % c.chunk
    elif c.window > 0:
        first = tl.maximum(positions - c.window + 1, 0)
    else:
        first = positions * 0
    return first


@triton.jit
def _widened(stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Converts cached numbers. Unsigned bytes are FP8, for which Ampere has no type."""
    if stored.dtype == tl.uint8:
        bits = stored.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x4000
        stored = bits.to(tl.float16, bitcast=True) * 256.0
    elif stored.dtype == tl.int8:
        stored = stored.to(tl.float32)
    return stored.to(dtype)
