"""Products with packed weights, in float32 arithmetic.

A matrix is cut into panels of 32 columns, each contiguous, so that a product reads memory once
and in order. A bfloat16 panel row is 16 words: word j holds column j in its low half and column
j + 16 in its high half, and a shift or a mask widens either to float32, exactly. 4-bit codes go
eight rows to a word, the first row lowest, and integers with 8 added.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from maxtext_vllm.architecture import Code
from maxtext_vllm.quant.coded import CodedMatrix, bits_of

PANEL = 32
ROWS_IN_WORD = 8
DTYPES = (jnp.bfloat16, jnp.float32)

_CODES: tuple[Code | None, ...] = None, "int8", "fp8", "int4", "fp4"  # As in handlers.cc.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """One matrix for each group. Every array is `[groups, panels, rows, a panel's row]`."""

    panels: Array
    width: int = dataclasses.field(metadata={"static": True})
    code: Code | None = dataclasses.field(default=None, metadata={"static": True})
    scales: Array | None = None
    zeros: Array | None = None


def pack(matrices: Float[Array, "groups depth width"]) -> Packed:
    panels = _panels(matrices)
    if matrices.dtype == jnp.bfloat16:
        low, high = jnp.split(panels, 2, axis=-1)
        panels = low.astype(jnp.uint32) | high.astype(jnp.uint32) << 16
    return Packed(panels, matrices.shape[-1])


def pack_coded(matrices: CodedMatrix) -> Packed:
    """They have a first axis of groups, and no short or scattered group of rows."""
    codes = matrices.codes
    groups, _, width = codes.shape
    if bits_of(matrices.code) == 4:
        unsigned = codes ^ 8 if matrices.code == "int4" else codes
        rows = unsigned.reshape(groups, -1, ROWS_IN_WORD, width)
        codes = sum(rows[:, :, i].astype(jnp.uint32) << 4 * i for i in range(ROWS_IN_WORD))
    zeros = None if matrices.zeros is None else _panels(matrices.zeros)
    return Packed(_panels(codes), width, matrices.code, _panels(matrices.scales), zeros)


def _panels(matrices: Array) -> Array:
    """XLA would widen 16-bit floats to move them, so bfloat16 is uint16, and float16 int16."""
    groups, depth, width = matrices.shape
    if matrices.dtype.itemsize == 2:
        bits = jnp.uint16 if matrices.dtype == jnp.bfloat16 else jnp.int16
        matrices = jax.lax.bitcast_convert_type(matrices, bits)
    padded = jnp.pad(matrices, ((0, 0), (0, 0), (0, -width % PANEL)))
    return padded.reshape(groups, depth, -1, PANEL).swapaxes(1, 2)


def columns(weights: Packed, ids: Int[Array, " n"]) -> Float[Array, "n depth"]:
    """Columns of the first matrix, so that a tied output head is also the embedding table."""
    picked = weights.panels[0, ids // PANEL, :, ids % weights.panels.shape[-1]]
    if weights.scales is not None:
        return picked * weights.scales[0, ids // PANEL, :, ids % PANEL]
    if picked.dtype == jnp.float32:
        return picked
    if picked.dtype == jnp.int16:
        return jax.lax.bitcast_convert_type(picked, jnp.float16).astype(jnp.float32)
    high = (ids % PANEL >= PANEL // 2)[:, None]
    return jax.lax.bitcast_convert_type(jnp.where(high, picked >> 16, picked) << 16, jnp.float32)


def matmul(
    x: Float[Array, "rows depth"], weights: Sequence[Packed], sizes: Int[Array, " groups"]
) -> Sequence[Float[Array, "rows width"]]:
    """`jax.lax.ragged_dot` with each of `weights`, in float32 and in one parallel loop.

    Rows past the last group cost nothing and give zeros.
    """
    operands = []
    for each in weights:
        groups, _, depth, _ = each.panels.shape
        depth *= ROWS_IN_WORD if each.code and bits_of(each.code) == 4 else 1
        if x.shape[1] != depth or sizes.shape != (groups,):
            raise ValueError(f"{x.shape} in {sizes.shape} groups does not fit {groups} x {depth}")
        optional = (jnp.zeros(0) if a is None else a for a in (each.scales, each.zeros))
        operands += [each.panels, *optional]
    codes = np.array([_CODES.index(each.code) for each in weights], np.int32)
    results = [jax.ShapeDtypeStruct((len(x), each.width), jnp.float32) for each in weights]
    call = jax.ffi.ffi_call("maxtext_matmul", results)
    return call(x.astype(jnp.float32), sizes.astype(jnp.int32), *operands, codes=codes)
