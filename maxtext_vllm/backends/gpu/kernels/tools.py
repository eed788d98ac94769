"""What the Triton kernels share."""

import triton
import triton.language as tl

from maxtext_vllm.backends.xla import dense_attention

LOG2_E = tl.constexpr(1.4426950408889634)
MASKED = tl.constexpr(dense_attention.MASKED)


@triton.jit
def below(index: tl.tensor, end: tl.constexpr, step: tl.constexpr) -> tl.tensor:
    """Returns `index < end`. It costs nothing if indices that come `step` at a time never pass."""
    return tl.full(index.shape, True, tl.int1) if end % step == 0 else index < end


@triton.jit
def load_rows(
    starts: tl.tensor, real: tl.tensor, size: tl.constexpr, padded: tl.constexpr
) -> tl.tensor:
    """Loads `size` numbers from each of `starts` that is `real`, and pads them with zeros."""
    columns = tl.arange(0, padded)[None, :]
    return tl.load(starts[:, None] + columns, real[:, None] & below(columns, size, padded), 0.0)


@triton.jit
def load_lines(
    starts: tl.tensor, real: tl.tensor, size: tl.constexpr, padded: tl.constexpr, like: tl.tensor
) -> tl.tensor:
    """As `load_rows`, from a cache that may keep the bits of numbers `like` these."""
    columns = tl.arange(0, padded)[None, :]
    stored = tl.load(starts[:, None] + columns, real[:, None] & below(columns, size, padded), 0)
    return stored.to(like.dtype, bitcast=True)


@triton.jit
def store_rows(starts: tl.tensor, real: tl.tensor, size: tl.constexpr, rows: tl.tensor) -> None:
    columns = tl.arange(0, rows.shape[1])[None, :]
    mask = real[:, None] & below(columns, size, rows.shape[1])
    tl.store(starts[:, None] + columns, rows.to(starts.dtype.element_ty), mask)


@triton.jit
def units_of(rows: tl.tensor, codes: tl.tensor) -> tl.tensor:
    """Returns each row's scale for these int8 or FP8 codes. It is NaN if the row is not finite."""
    sizes = tl.abs(rows)
    peaks = tl.max(tl.where(sizes < float("inf"), sizes, float("inf")), 1)
    units = tl.div_rn(peaks, 127.0 if codes.dtype.element_ty == tl.int8 else 448.0)
    return tl.where(peaks < float("inf"), units, float("nan"))


@triton.jit
def rounded(rows: tl.tensor, units: tl.tensor, codes: tl.tensor) -> tl.tensor:
    rows = tl.where(
        units[:, None] > 0, tl.div_rn(rows, tl.where(units > 0, units, 1.0)[:, None]), 0.0
    )
    if codes.dtype.element_ty == tl.int8:
        # Adding 1.5 * 2 ** 23 leaves the nearest integer in the last bits.
        stored = (rows + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        stored = rows.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    return stored


@triton.jit
def load_sum(
    starts: tl.tensor, real: tl.tensor, terms: tl.constexpr, apart: tl.constexpr
) -> tl.tensor:
    """Returns the float32 sum of so many terms, which lie `apart`."""
    total = tl.load(starts, real, 0.0).to(tl.float32)
    for term in tl.static_range(1, terms):
        total += tl.load(starts + term * apart, real, 0.0).to(tl.float32)
    return total


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: "tl.tensor | None" = None) -> tl.tensor:
    """Multiplies in full precision. By default Triton would round float32 to 19 bits."""
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def ordered(x: tl.tensor) -> tl.tensor:
    """Returns integers in the floats' order. NaN ranks first, so that a choice is always made."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(x != x, 2**31 - 1, tl.where(bits < 0, bits ^ (2**31 - 1), bits))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    more = 1 + small
    # The last factor restores what 1 + small rounds away.
    return tl.maximum(x, 0.0) + tl.where(more == 1, small, tl.log(more) * (small / (more - 1)))
