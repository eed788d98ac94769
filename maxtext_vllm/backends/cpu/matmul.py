"""Products with packed weights, in float32 arithmetic.

A matrix is cut into panels of 32 columns, each contiguous, so that a product reads memory once
and in order. A bfloat16 panel row is 16 words: word j holds column j in its low half and column
j + 16 in its high half, and a shift or a mask widens either to float32, exactly.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from maxtext_vllm.quant.eight_bit import Quantized

PANEL = 32
DTYPES = (jnp.bfloat16, jnp.float32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """One matrix for each group, as `[groups, panels, depth, 16 words or 32 floats or bytes]`."""

    panels: Array
    width: int = dataclasses.field(metadata={"static": True})
    scales: Float[Array, "groups panels 1 columns"] | None = None  # Of bytes.


def pack(matrices: Float[Array, "groups depth width"] | Quantized) -> Packed:
    if isinstance(matrices, Quantized):
        return dataclasses.replace(pack(matrices.values), scales=pack(matrices.scales).panels)
    groups, depth, width = matrices.shape
    if matrices.dtype == jnp.bfloat16:
        matrices = jax.lax.bitcast_convert_type(matrices, jnp.uint16)
    padded = jnp.pad(matrices, ((0, 0), (0, 0), (0, -width % PANEL)))
    panels = padded.reshape(groups, depth, -1, PANEL).swapaxes(1, 2)
    if panels.dtype == jnp.uint16:
        low, high = jnp.split(panels, 2, axis=-1)
        panels = low.astype(jnp.uint32) | high.astype(jnp.uint32) << 16
    return Packed(panels, width)


def columns(weights: Packed, ids: Int[Array, " n"]) -> Float[Array, "n depth"]:
    """Columns of the first matrix, so that a tied output head is also the embedding table."""
    picked = weights.panels[0, ids // PANEL, :, ids % weights.panels.shape[-1]]
    if weights.scales is not None:
        return picked * weights.scales[0, ids // PANEL, :, ids % PANEL]
    if picked.dtype == jnp.float32:
        return picked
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
        if x.shape[1] != depth or sizes.shape != (groups,):
            raise ValueError(f"{x.shape} in {sizes.shape} groups does not fit {groups} x {depth}")
        operands += [each.panels, jnp.zeros(0) if each.scales is None else each.scales]
    results = [jax.ShapeDtypeStruct((len(x), each.width), jnp.float32) for each in weights]
    call = jax.ffi.ffi_call("maxtext_matmul", results)
    return call(x.astype(jnp.float32), sizes.astype(jnp.int32), *operands)
