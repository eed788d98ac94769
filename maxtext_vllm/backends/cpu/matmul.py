"""Products with packed weights, in float32 arithmetic.

A matrix is cut into panels of 32 columns, each contiguous, so that a product reads memory once
and in order. A bfloat16 panel row is 16 words: word j holds column j in its low half and column
j + 16 in its high half, and a shift or a mask widens either to float32, exactly. 4-bit codes go
eight rows to a word, the first row lowest, and integers with 8 added.

AMX and VNNI multiply a word of several rows at once. Where the processor has them, a word holds two
rows of bfloat16s, or four of int8s with 128 added, and each half of a panel is contiguous.

For inputs in 16 bits, a word holds two rows of int16s, in whole panels.

For inputs in 8 bits, a word holds four rows of int8s with 128 added, in whole panels. Of 4-bit
integers, with 8 added, the low halves of its bytes hold four rows, and the high halves those 32 on.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from maxtext_vllm.backends.cpu import library
from maxtext_vllm.model.architecture import Code
from maxtext_vllm.quant.coded import CodedMatrix, bits_of
from maxtext_vllm.utils.integers import cdiv

PANEL = 32
ROWS_IN_WORD = 8
INPUT_BLOCK = 32
SHORT_BLOCK = 64
DTYPES = (jnp.bfloat16, jnp.float32)

_TILE_ROWS = 16  # Of words.
_MOST_INT8_DEPTH = 2**15  # Its sums fit 32 bits.
# A code and the rows in a word, in the order of handlers.cc.
_FORMATS: tuple[tuple[str | None, int], ...]
_FORMATS = (None, 1), ("int8", 1), ("fp8", 1), ("int4", 8), ("fp4", 8), (None, 2), ("int8", 4)
_FORMATS += (("int16", 2),)
_ROUNDING = "int8", "int4"  # Those with a rounded input follow.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """One matrix for each group. Every array is `[groups, panels, rows, a panel's row]`.

    With one group, the arrays may hold the panels of several matrices in turn, of these `widths`.
    """

    panels: Array
    widths: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    code: Code | Literal["int16"] | None = dataclasses.field(
        default=None, metadata={"static": True}
    )
    scales: Array | None = None
    zeros: Array | None = None
    rows_in_word: int = dataclasses.field(default=1, metadata={"static": True})
    rounds_input: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def format(self) -> int:
        if self.rounds_input:
            return len(_FORMATS) + _ROUNDING.index(self.code)
        return _FORMATS.index((self.code, self.rows_in_word))


def pack(matrices: Float[Array, "groups depth width"]) -> Packed:
    _, depth, width = matrices.shape
    if matrices.dtype == jnp.bfloat16 and not depth % (2 * _TILE_ROWS) and library.has_amx():
        bits = jax.lax.bitcast_convert_type(matrices, jnp.uint16)
        return Packed(_halves(_panels(_words(bits, 2))), (width,), rows_in_word=2)
    panels = _panels(matrices)
    if matrices.dtype == jnp.bfloat16:
        low, high = jnp.split(panels, 2, axis=-1)
        panels = low.astype(jnp.uint32) | high.astype(jnp.uint32) << 16
    return Packed(panels, (width,))


def pack_shorts(matrices: Float[Array, "groups depth width"]) -> Packed:
    """Packs matrices as int16s, with their depth padded to whole blocks.

    A column's scale keeps the norm of each block below 2 ** 15, as short_matmul.h needs. It is a
    power of 2, so that all but the smallest bfloat16s stay exact.
    """
    groups, depth, width = matrices.shape
    padded = jnp.pad(matrices.astype(jnp.float32), ((0, 0), (0, -depth % SHORT_BLOCK), (0, 0)))
    norms = jnp.linalg.norm(padded.reshape(groups, -1, SHORT_BLOCK, width), axis=2)
    largest = norms.max(axis=1, keepdims=True)
    scales = jnp.ldexp(jnp.float32(1), jnp.frexp(jnp.maximum(largest, 1e-15) / 32760)[1])
    shorts = jax.lax.bitcast_convert_type(jnp.round(padded / scales).astype(jnp.int16), jnp.uint16)
    scales = jnp.where(jnp.isfinite(largest), scales, jnp.nan)
    return Packed(_panels(_words(shorts, 2)), (width,), "int16", _panels(scales), rows_in_word=2)


def pack_coded(matrices: CodedMatrix, rounds_input: bool = False) -> Packed:
    """Packs quantized matrices for the kernel.

    They must have a first axis of groups, and no short or scattered group of rows.
    """
    codes = matrices.codes
    width = codes.shape[-1]
    scales = _panels(matrices.scales)
    zeros = None if matrices.zeros is None else _panels(matrices.zeros)
    if rounds_input:
        bits = bits_of(matrices.code)
        unsigned = jax.lax.bitcast_convert_type(codes, jnp.uint8) ^ 2 ** (bits - 1)
        if bits == 4:
            low, high = jnp.unstack(
                unsigned.reshape(len(codes), -1, 2, INPUT_BLOCK * width), axis=2
            )
            unsigned = (low | high << 4).reshape(len(codes), -1, width)
        panels = _panels(_words(unsigned, 4))
        return Packed(panels, (width,), matrices.code, scales, zeros, 32 // bits, rounds_input=True)
    if _suits_vnni(matrices):
        words = _words(jax.lax.bitcast_convert_type(codes, jnp.uint8) ^ 128, 4)
        return Packed(_halves(_panels(words)), (width,), "int8", scales, rows_in_word=4)
    rows = 1
    if bits_of(matrices.code) == 4:
        rows = ROWS_IN_WORD
        codes = _words(codes ^ 8 if matrices.code == "int4" else codes, rows)
    return Packed(_panels(codes), (width,), matrices.code, scales, zeros, rows)


def joined(parts: Sequence[Packed]) -> tuple[Packed, ...]:
    """Returns like matrices in one set of arrays, since a step pays for each array it takes."""

    def kind(part: Packed) -> object:
        arrays = part.panels, part.scales, part.zeros
        return part.format, *(a is None or (a.dtype, a.shape[2:]) for a in arrays)

    if len(parts[0].panels) > 1 or len(set(map(kind, parts))) > 1:
        return tuple(parts)
    widths = tuple(width for part in parts for width in part.widths)
    alike = (dataclasses.replace(part, widths=widths) for part in parts)
    return (jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=1), *alike),)


def _suits_vnni(matrices: CodedMatrix) -> bool:
    depth = matrices.codes.shape[1]
    plain = matrices.code == "int8" and matrices.zeros is None and matrices.group >= depth
    return (
        plain and not depth % (4 * _TILE_ROWS) and depth <= _MOST_INT8_DEPTH and library.has_vnni()
    )


def _words(unsigned: Array, rows_in_word: int) -> Array:
    groups, _, width = unsigned.shape
    rows = unsigned.reshape(groups, -1, rows_in_word, width).astype(jnp.uint32)
    bits = 32 // rows_in_word
    return jnp.asarray(sum(rows[:, :, i] << bits * i for i in range(rows_in_word)))


def _panels(matrices: Array) -> Array:
    """Cuts matrices into panels.

    XLA would widen 16-bit floats to move them, so bfloat16 becomes uint16, and float16 int16.
    """
    groups, depth, width = matrices.shape
    if matrices.dtype.itemsize == 2:
        bits = jnp.uint16 if matrices.dtype == jnp.bfloat16 else jnp.int16
        matrices = jax.lax.bitcast_convert_type(matrices, bits)
    padded = jnp.pad(matrices, ((0, 0), (0, 0), (0, -width % PANEL)))
    return padded.reshape(groups, depth, -1, PANEL).swapaxes(1, 2)


def _halves(panels: Array) -> Array:
    groups, _, depth, _ = panels.shape
    split = panels.reshape(groups, -1, depth, 2, PANEL // 2)
    return split.swapaxes(2, 3).reshape(groups, -1, depth, PANEL // 2)


def columns(weights: Packed, ids: Int[Array, " n"]) -> Float[Array, "n depth"]:
    """Returns columns of the first matrix, so that a tied head is also the embedding table."""
    panel = weights.panels.shape[-1] if weights.rows_in_word > 1 else PANEL
    picked = weights.panels[0, ids // panel, :, ids % weights.panels.shape[-1]]
    if weights.rows_in_word == 2:
        pairs = jnp.stack([picked << 16, picked >> 16 << 16], axis=-1)
        return jax.lax.bitcast_convert_type(pairs.reshape(len(ids), -1), jnp.float32)
    if weights.rows_in_word == 4:
        unsigned = jax.lax.bitcast_convert_type(picked, jnp.uint8).reshape(len(ids), -1)
        picked = unsigned.astype(jnp.float32) - 128
    if weights.scales is not None:
        scales = weights.scales[0, ids // PANEL, :, ids % PANEL]
        return (picked.reshape(*scales.shape, -1) * scales[..., None]).reshape(picked.shape)
    if picked.dtype == jnp.float32:
        return picked
    if picked.dtype == jnp.int16:
        return jax.lax.bitcast_convert_type(picked, jnp.float16).astype(jnp.float32)
    high = (ids % PANEL >= PANEL // 2)[:, None]
    return jax.lax.bitcast_convert_type(jnp.where(high, picked >> 16, picked) << 16, jnp.float32)


def matmul(
    x: Float[Array, "rows depth"],
    weights: Sequence[Packed],
    sizes: Int[Array, " groups"],
    gated: bool = False,
) -> Sequence[Float[Array, "rows width"]]:
    """Computes `jax.lax.ragged_dot` with each of `weights`, in float32 and in one parallel loop.

    Rows past the last group cost nothing and give zeros. If two matrices are `gated`, the first
    result is the SiLU of its product, times the second's.
    """
    if weights[0].code == "int16":
        x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % SHORT_BLOCK)))
    operands: list[Array] = []
    codes: list[int] = []
    places: list[tuple[int, int]] = []  # A matrix's first panel, and how many its arrays have.
    for each in weights:
        groups, _, depth, _ = each.panels.shape
        depth *= each.rows_in_word
        if x.shape[1] != depth or sizes.shape != (groups,):
            raise ValueError(f"{x.shape} in {sizes.shape} groups does not fit {groups} x {depth}")
        optional = [jnp.zeros(0) if a is None else a for a in (each.scales, each.zeros)]
        *firsts, total = itertools.accumulate((cdiv(n, PANEL) for n in each.widths), initial=0)
        operands += [each.panels, *optional] * len(firsts)
        codes += [each.format] * len(firsts)
        places += [(first, total) for first in firsts]
    widths = [width for each in weights for width in each.widths]
    results = [jax.ShapeDtypeStruct((len(x), width), jnp.float32) for width in widths]
    return jax.ffi.ffi_call("maxtext_matmul", results)(
        x.astype(jnp.float32),
        sizes.astype(jnp.int32),
        *operands,
        codes=np.array(codes, np.int32),
        places=np.array(places, np.int32).ravel(),
        gated=gated,
    )
