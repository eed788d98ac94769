"""The kernel for every product with experts or quantized weights. products.py launches it.

It computes the result's transpose, a tile of columns by a tile of rows. Tensor cores take their
first operand from registers, where codes are decoded, and their second may be as narrow as a batch
of eight. With experts a row is a *pair*: a token and one of its choices, in the router's order.
"""

import dataclasses
from typing import Any, NamedTuple

import triton
import triton.language as tl

from maxtext_vllm.backends.gpu.kernels.codes import decode
from maxtext_vllm.backends.gpu.kernels.tools import below, dot


class Weights(NamedTuple):
    """Floats `[groups, depth, width]`, or the arrays of a `TiledMatrix`."""

    matrices: Any
    scales: Any = None
    zeros: Any = None
    row_groups: Any = None


class Rows(NamedTuple):
    """Which matrix each row meets: the only one, its group's in `sizes`, or its pair's expert's.

    `order` lists the pairs by group, where the rows do not lie in that order.
    """

    count: Any
    sizes: Any = None
    order: Any = None
    experts: Any = None
    first_expert: Any = None
    num_tokens: Any = None


class Finish(NamedTuple):
    """What joins the sums: a weight for each pair, and the biases of a gate and its partner."""

    routing_weights: Any = None
    gate_bias: Any = None
    up_bias: Any = None


@dataclasses.dataclass(frozen=True)
class Product:
    groups: int
    padded_groups: int
    depth: int
    width: int  # Of the result.
    tile_rows: int
    tile_columns: int  # Of the matrix.
    step: int
    splits: int = 1  # Each has a part of the steps, and gives one term of the result.
    short_rows: int = 0  # A group's last tile has only so many, if that is enough.
    band: int = 1  # So many tiles of rows go through the columns together, to share the cache.
    transposed: bool = False
    top_k: int = 1
    padded_top_k: int = 1
    pairs_per_input: int = 1
    fills: bool = False  # Whether unsorted pairs that have no expert here get zeros.
    sides: int = 1  # With 2, the matrix is a gate and its partner, which `activation` joins.
    activation: str | None = None
    alpha: float = 0.0
    limit: float = 0.0
    shift: float = 0.0
    code: str | None = None
    parts: int = 1
    decoders: str = ""  # With a rounded input, the codes go to the tensor cores as they are.
    scale_rows: int = 1
    span: int = 0  # Of the depth, is summed before it is scaled. With 0 the weights are scaled.
    zeros_last: bool = False  # Zero points are taken from the sums, and not from each weight.
    input_blocks: int = 1
    stages: int = 1


@triton.jit
def product(
    x: tl.tensor,
    x_scales: "tl.tensor | None",
    weights: Weights,
    rows: Rows,
    finish: Finish,
    out: tl.tensor,
    c: tl.constexpr,
) -> None:
    stride: tl.constexpr = c.tile_columns // c.sides
    blocks: tl.constexpr = (c.width + stride - 1) // stride * c.splits
    arrays = x, x_scales, weights, finish, out
    item = tl.program_id(0)
    if rows.experts is not None:
        _by_pair(arrays, rows, blocks, c)
    elif rows.sizes is not None:
        groups = tl.arange(0, c.padded_groups)
        sizes = tl.load(rows.sizes + groups, groups < c.groups, 0)
        if rows.order is None:  # Rows past the last group are one more, which gives zeros.
            sizes = tl.where(groups == c.groups, rows.count - tl.sum(sizes), sizes)
        tiles = tl.cdiv(sizes, c.tile_rows)
        earlier = tl.cumsum(tiles, 0) <= item // blocks
        group = tl.sum(earlier.to(tl.int32))
        if group <= c.groups:
            done = (item // blocks - tl.sum(tl.where(earlier, tiles, 0))) * c.tile_rows
            left = tl.sum(tl.where(groups == group, sizes, 0)) - done
            start = tl.sum(tl.where(earlier, sizes, 0)) + done
            if c.short_rows > 0 and left <= c.short_rows:
                _sorted_tile(arrays, rows, group, start, left, item % blocks, c.short_rows, c)
            else:
                _sorted_tile(arrays, rows, group, start, left, item % blocks, c.tile_rows, c)
    else:
        first = item // (c.band * blocks) * c.band
        height = tl.minimum(tl.cdiv(rows.count, c.tile_rows) - first, c.band)
        place = item % (c.band * blocks)
        within = (first + place % height) * c.tile_rows + tl.arange(0, c.tile_rows)
        real = within < rows.count
        _tile(arrays, item * 0, tl.where(real, within, 0), real, place // height, c)


@triton.jit
def _sorted_tile(
    arrays: tl.tuple,
    rows: Rows,
    group: tl.tensor,
    start: tl.tensor,
    left: tl.tensor,
    block: tl.tensor,
    height: tl.constexpr,
    c: tl.constexpr,
) -> None:
    real = tl.arange(0, height) < left
    pairs = start + tl.arange(0, height)
    if rows.order is not None:
        pairs = tl.load(rows.order + pairs, real, 0)
    _tile(arrays, group, tl.where(real, pairs, 0), real, block, c)


@triton.jit
def _by_pair(arrays: tl.tuple, rows: Rows, blocks: tl.constexpr, c: tl.constexpr) -> None:
    """All tokens fit one tile, so the first pair to have an expert computes it for them all."""
    tokens = tl.arange(0, c.tile_rows)[:, None]
    choices = tl.arange(0, c.padded_top_k)[None, :]
    num_tokens = tl.minimum(tl.load(rows.num_tokens), rows.count // c.top_k)
    everyone = tokens * c.top_k + choices
    chosen = tl.load(rows.experts + everyone, (tokens < num_tokens) & (choices < c.top_k), -1)
    first_expert = tl.load(rows.first_expert)
    if c.fills:  # By the last programs, which have the fewest tiles.
        for pair in range(
            tl.num_programs(0) - 1 - tl.program_id(0), rows.count, tl.num_programs(0)
        ):
            own = tl.load(rows.experts + pair) - first_expert
            if (own < 0) | (own >= c.groups) | (pair >= num_tokens * c.top_k):
                for start in range(0, c.width, 1024):
                    columns = start + tl.arange(0, 1024)
                    tl.store(arrays[4] + pair * c.width + columns, 0.0, columns < c.width)
    items = num_tokens * c.top_k * blocks
    for item in tl.range(tl.program_id(0), items, tl.num_programs(0), disable_licm=True):
        pair = item // blocks
        expert = tl.load(rows.experts + pair)
        pairs = tl.min(tl.where(chosen == expert, everyone, rows.count), 1)
        group = expert - first_expert
        if (group >= 0) & (group < c.groups) & (tl.min(pairs) == pair):
            real = pairs < rows.count
            _tile(arrays, group, tl.where(real, pairs, pair), real, item % blocks, c)


@triton.jit
def _tile(
    arrays: tl.tuple,
    group: tl.tensor,
    pairs: tl.tensor,
    real: tl.tensor,
    block: tl.tensor,
    c: tl.constexpr,
) -> None:
    """Computes one tile. A row that is not `real` has some other's place, and is not read."""
    x, x_scales, weights, finish, out = arrays
    stride: tl.constexpr = c.tile_columns // c.sides
    stored_width: tl.constexpr = c.sides * c.width
    steps: tl.constexpr = (c.depth + c.step - 1) // c.step
    share: tl.constexpr = (steps + c.splits - 1) // c.splits
    split = block % c.splits
    start = block // c.splits * stride
    lanes = tl.arange(0, c.tile_columns)
    in_width = below(start + lanes % stride, c.width, stride)
    columns = start + lanes % stride + lanes // stride * c.width
    inputs = (pairs // c.pairs_per_input).to(tl.int64)
    first = split * share
    end = tl.where(group < c.groups, tl.minimum(first + share, steps), 0)
    matrix = tl.minimum(group, c.groups - 1).to(tl.int64)
    x += inputs[None, :] * c.depth
    if c.code is None:
        values = weights.matrices + matrix * (c.depth * stored_width)
        y = _sum_floats(x, real, values, columns, in_width, first, end, stored_width, c)
    else:
        if x_scales is not None:
            x_scales += inputs * c.input_blocks
        columns = tl.where(in_width, columns, 0)
        y = _sum_codes(x, real, x_scales, weights, matrix, columns, first, end, stored_width, c)
        y = tl.where(group < c.groups, y, 0.0)  # Padding's scales may be NaN.

    if finish.routing_weights is not None:
        y *= tl.load(finish.routing_weights + pairs)[None, :]
    own = start + tl.arange(0, stride)[:, None]
    mask = below(own, c.width, stride)
    if c.sides == 2:
        y, up = y.reshape(2, stride, real.shape[0]).permute(1, 2, 0).split()
        if finish.gate_bias is not None:
            y += tl.load(finish.gate_bias + matrix * c.width + own, mask, 0.0)
            up += tl.load(finish.up_bias + matrix * c.width + own, mask, 0.0)
        y = _gated(y, up, c)
    places = (pairs * c.splits + split).to(tl.int64)[None, :] * c.width + own
    tl.store(out + places, y.to(out.dtype.element_ty), mask & real[None, :])


@triton.jit
def _sum_floats(
    x: tl.tensor,
    real: tl.tensor,
    values: tl.tensor,
    columns: tl.tensor,
    in_width: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    width: tl.constexpr,
    c: tl.constexpr,
) -> tl.tensor:
    y = tl.zeros((c.tile_columns, real.shape[0]), tl.float32)
    for step in range(first, end):
        inner = step * c.step + tl.arange(0, c.step)
        in_depth = below(inner, c.depth, c.step)
        if c.transposed:
            places = columns[:, None] * c.depth + inner[None, :]
        else:
            places = columns[:, None] + inner[None, :] * width
        w = tl.load(values + places, in_width[:, None] & in_depth[None, :], 0.0)
        y = dot(w, tl.load(x + inner[:, None], in_depth[:, None] & real[None, :], 0.0), y)
    return y


@triton.jit
def _sum_codes(
    x: tl.tensor,
    real: tl.tensor,
    x_scales: "tl.tensor | None",
    weights: Weights,
    matrix: tl.tensor,
    columns: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    width: tl.constexpr,
    c: tl.constexpr,
) -> tl.tensor:
    steps: tl.constexpr = (c.depth + c.step - 1) // c.step
    size: tl.constexpr = c.step // c.parts
    group_size: tl.constexpr = c.depth // c.scale_rows
    dtype: tl.constexpr = x.dtype.element_ty
    words = weights.matrices.to(tl.pointer_type(tl.uint16 if x_scales is None else dtype))
    words += (matrix * steps * width + columns[:, None]) * size + tl.arange(0, size)[None, :]
    y = tl.zeros((c.tile_columns, real.shape[0]), tl.float32)
    sums = tl.zeros(y.shape, tl.int32 if dtype == tl.int8 else tl.float32)
    input_sums = y
    # A plain `range` would fetch ahead only what goes to the tensor cores.
    for step in tl.range(first, end, num_stages=c.stages):
        stored = tl.load(words + step.to(tl.int64) * (width * size))
        for part in tl.static_range(c.parts):
            start = step * c.step + part * size
            inner = start + tl.arange(0, size)
            in_depth = below(inner, c.depth, c.step)
            xs = tl.load(x + inner[:, None], in_depth[:, None] & real[None, :], 0.0)
            if weights.row_groups is not None:
                own = tl.load(weights.row_groups + matrix * c.depth + inner, in_depth, 0)[None, :]
            else:
                own = start if c.scale_rows == 1 or group_size % size == 0 else inner[None, :]
                own = own // group_size
                if c.depth % c.step != 0:
                    own = tl.minimum(own, c.scale_rows - 1)
            row = matrix * c.scale_rows + own
            if x_scales is None:
                w = decode(stored, part, dtype, c)
                if c.zeros_last:
                    input_sums = dot(tl.full(w.shape, 1, tl.float32).to(dtype), xs, input_sums)
                elif weights.zeros is not None:
                    w -= _factors(weights.zeros, row, columns, width).to(tl.float32).to(dtype)
                if c.span == 0:
                    w = _scaled(w, _factors(weights.scales, row, columns, width))
                sums = dot(w, xs, sums)
            elif c.code == "int8":
                sums = tl.dot(stored, xs, sums, out_dtype=tl.int32)
            else:
                fp8s = stored.to(tl.float8e4nv, bitcast=True), xs.to(tl.float8e4nv, bitcast=True)
                sums = tl.dot(fp8s[0], fp8s[1], sums)
            if c.span > 0 and c.span <= c.step and (part + 1) * size % c.span == 0:
                if c.zeros_last:
                    sums -= _factors(weights.zeros, row, columns, width).to(tl.float32) * input_sums
                    input_sums = tl.zeros_like(y)
                if c.scale_rows == 1:
                    y += sums
                else:
                    factors = _factors(weights.scales, row, columns, width).to(tl.float32)
                    if c.input_blocks > 1:
                        factors *= tl.load(x_scales + own)[None, :]
                    y += sums * factors
                sums = tl.zeros_like(sums)
    if c.span == 0 or c.span > c.step:
        y = sums.to(tl.float32)
    if c.span > 0 and c.scale_rows == 1:
        y *= _factors(weights.scales, matrix, columns, width).to(tl.float32)
    if x_scales is not None and c.input_blocks == 1:
        y *= tl.load(x_scales)[None, :]
    return y


@triton.jit
def _factors(
    array: tl.tensor, row: tl.tensor, columns: tl.tensor, width: tl.constexpr
) -> tl.tensor:
    """Loads scales or zero points. Triton fetches ahead only what comes 32 bits at a time."""
    dtype: tl.constexpr = array.dtype.element_ty
    count: tl.constexpr = 32 // dtype.primitive_bitwidth
    if count == 1 or width % count != 0:
        factors = tl.load(array + row * width + columns[:, None])
    else:
        words = array.to(tl.pointer_type(tl.int32)) + row * (width // count)
        bits = tl.load(words + columns[:, None] // count) >> columns[:, None] % count * (
            32 // count
        )
        factors = bits.to(tl.int16 if count == 2 else tl.int8).to(dtype, bitcast=True)
    return factors


@triton.jit
def _scaled(w: tl.tensor, scales: tl.tensor) -> tl.tensor:
    if scales.dtype == w.dtype:
        product = w * scales
    else:
        product = (w.to(tl.float32) * scales.to(tl.float32)).to(w.dtype)
    return product


@triton.jit
def _gated(gate: tl.tensor, up: tl.tensor, c: tl.constexpr) -> tl.tensor:
    if c.activation == "silu":
        share = tl.sigmoid(gate)
    elif c.activation == "gelu":
        share = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
    elif c.activation == "gelu_tanh":
        share = tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    elif c.activation == "relu":
        share = (gate > 0).to(tl.float32)
    else:  # Written so that a NaN stays one.
        gate = tl.where(gate > c.limit, c.limit, gate)
        up = tl.where(up > c.limit, c.limit, tl.where(up < -c.limit, -c.limit, up)) + c.shift
        share = tl.sigmoid(c.alpha * gate)
    return gate * share * up


@dataclasses.dataclass(frozen=True)
class Gradient:
    padded_groups: int
    depth: int
    width: int
    tile_rows: int
    tile_depth: int
    tile_width: int


@triton.jit
def kernels_gradient(
    x: tl.tensor, dy: tl.tensor, sizes: tl.tensor, out: tl.tensor, c: tl.constexpr
) -> None:
    """Computes a tile of `x.T @ dy` over one group's rows."""
    across: tl.constexpr = (c.width + c.tile_width - 1) // c.tile_width
    down: tl.constexpr = (c.depth + c.tile_depth - 1) // c.tile_depth
    item = tl.program_id(0)
    group = item // (across * down)
    groups = tl.arange(0, c.padded_groups)
    first_row = tl.sum(tl.load(sizes + groups, groups < group, 0))
    size = tl.load(sizes + group)
    inner = item // across % down * c.tile_depth + tl.arange(0, c.tile_depth)
    columns = item % across * c.tile_width + tl.arange(0, c.tile_width)
    in_depth = below(inner, c.depth, c.tile_depth)
    in_width = below(columns, c.width, c.tile_width)[None, :]
    total = tl.zeros((c.tile_depth, c.tile_width), tl.float32)
    for start in range(0, size, c.tile_rows):
        within = start + tl.arange(0, c.tile_rows)[:, None]
        rows = (first_row + within).to(tl.int64)
        xs = tl.load(x + rows * c.depth + inner[None, :], (within < size) & in_depth[None, :], 0.0)
        dys = tl.load(dy + rows * c.width + columns[None, :], (within < size) & in_width, 0.0)
        total = dot(xs.T, dys, total)
    places = (group.to(tl.int64) * c.depth + inner[:, None]) * c.width + columns[None, :]
    tl.store(out + places, total.to(out.dtype.element_ty), in_depth[:, None] & in_width)
