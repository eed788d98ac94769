"""What the Pallas kernels for Triton share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array

from maxtext_vllm.backends.gpu.device import Gpu
from maxtext_vllm.backends.xla.matmul import precision
from maxtext_vllm.compat.jax import triton_offsets
from maxtext_vllm.quant.scaled import numbers

triton_offsets.widen_for_bytes()


def launch(
    gpu: Gpu,
    kernel: Callable[..., None],
    results: Any,
    programs: int,
    *,
    warps: int = 4,
    stages: int = 1,
    aliases: dict[int, int] | None = None,
) -> Callable[..., Any]:
    """Returns a call that runs `programs` copies of the kernel. Each sees every array whole."""
    return pl.pallas_call(
        kernel,
        out_shape=results,
        grid=(programs,),
        input_output_aliases=aliases or {},
        compiler_params=triton.CompilerParams(num_warps=warps, num_stages=stages),
        interpret=gpu.interpret,
    )


def exp2(gpu: Gpu, x: Array) -> Array:
    """Computes 2**x in one instruction. CUDA's own spends more on results below 2**-126."""
    return jnp.exp2(x) if gpu.interpret else _instruction("ex2.approx.ftz.f32", x)


def fma(gpu: Gpu, a: Array, b: Any, c: Array) -> Array:
    """Computes `a * b + c` in one instruction, which XLA would leave as two."""
    if gpu.interpret:
        return a * b + c
    return _instruction("fma.rn.f32", a, jnp.full_like(a, b), jnp.broadcast_to(c, a.shape))


def _instruction(name: str, *operands: Array) -> Array:
    """Applies one PTX instruction to each element of float32 arrays."""
    registers = ", ".join(f"${index}" for index in range(len(operands) + 1))
    return triton.elementwise_inline_asm(
        f"{name} {registers};",
        args=operands,
        constraints="=f" + ",f" * len(operands),
        pack=1,
        result_shape_dtypes=[jax.ShapeDtypeStruct(operands[0].shape, jnp.float32)],
    )[0]


def div_mod(a: Any, b: Any) -> tuple[Array, Array]:
    """Returns the quotient and remainder of numbers that are not negative.

    `//` and `%` would spend instructions on the signs.
    """
    b = jnp.asarray(b, jnp.int32)
    return jax.lax.div(a, b), jax.lax.rem(a, b)


def dot(a: Array, b: Array, axes: tuple[int, int] = (1, 0)) -> Array:
    contracted = ((axes[0],), (axes[1],)), ((), ())
    return jax.lax.dot_general(a, b, contracted, precision(a.dtype), jnp.float32)


def widen(values: Array, dtype: jnp.dtype) -> Array:
    """Converts cached values to `dtype`, reading unsigned bytes as FP8."""
    return (numbers("fp8", values) if values.dtype == jnp.uint8 else values).astype(dtype)


def load(ref: Any, rows: Array, columns: Array, *masks: Array | None) -> Array:
    """Loads `[*rows.shape, len(columns)]` of a matrix, with zeros where any mask is false."""
    view, mask = _view(ref, rows, columns, masks)
    return triton.load(view, mask=mask, other=None if mask is None else 0)


def store(ref: Any, rows: Array, columns: Array, value: Array, *masks: Array | None) -> None:
    view, mask = _view(ref, rows, columns, masks)
    triton.store(view, value.astype(ref.dtype), mask=mask)


def below(columns: Array, end: int, step: int) -> Array | None:
    """Returns `columns < end`, or None if columns that come `step` at a time never pass `end`."""
    return None if end % step == 0 else columns < end


def down(mask: Array | None) -> Array | None:
    """Turns a mask of columns into a mask of rows."""
    return None if mask is None else mask[:, None]


def _view(
    ref: Any, rows: Array, columns: Array, masks: tuple[Array | None, ...]
) -> tuple[Any, Array | None]:
    """Returns a view of these rows and columns, and the masks combined into one.

    Interpret mode takes a mask with two arrays of indices, and not with an array and a slice.
    """
    shape = (*rows.shape, len(columns))
    mask = None
    for each in masks:
        if each is not None:
            each = jnp.broadcast_to(each, shape)
            mask = each if mask is None else mask & each
    return ref.at[jnp.broadcast_to(rows[..., None], shape), jnp.broadcast_to(columns, shape)], mask
