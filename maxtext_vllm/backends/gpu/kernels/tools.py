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
def store_rows(starts: tl.tensor, real: tl.tensor, size: tl.constexpr, rows: tl.tensor) -> None:
    columns = tl.arange(0, rows.shape[1])[None, :]
    mask = real[:, None] & below(columns, size, rows.shape[1])
    tl.store(starts[:, None] + columns, rows.to(starts.dtype.element_ty), mask)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: "tl.tensor | None" = None) -> tl.tensor:
    """Multiplies in full precision. By default Triton would round float32 to 19 bits."""
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1
