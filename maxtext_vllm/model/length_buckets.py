"""Pads a batch at its end, so that calls outside `jit` on texts of like lengths share programs.

No token sees those after it, so the padding changes no result.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_SMALLEST_STEP = 8


class DenseInputs(NamedTuple):
    """The arrays of a call of `Transformer`, as the caller gave them."""

    tokens: Any
    positions: Any
    segment_ids: Any
    mask: Any
    forced_experts: Any


def bucket(length: int) -> int:
    """Rounds up to one of four lengths in each doubling."""
    return length + -length % max(_SMALLEST_STEP, 1 << max(length.bit_length() - 3, 0))


def padded(inputs: DenseInputs) -> DenseInputs:
    """Repeats the last token. Misshapen inputs stay as they are, for the model to refuse."""
    length = inputs.tokens.shape[1]
    extra = bucket(length) - length
    if not extra or isinstance(inputs.tokens, jax.core.Tracer):
        return inputs
    if inputs.positions is None:
        inputs = inputs._replace(positions=np.arange(length)[None])
    arrays = {}
    for name, value in inputs._asdict().items():
        if value is None:
            continue
        xp = jnp if isinstance(value, jax.Array) else np
        array = xp.asarray(value)
        axes = range(array.ndim)[-2:] if name == "mask" else [1]
        if array.ndim < 2 or any(array.shape[axis] != length for axis in axes):
            return inputs
        widths = [(0, extra if axis in axes else 0) for axis in range(array.ndim)]
        arrays[name] = xp.pad(array, widths, mode="edge")
    return inputs._replace(**arrays)
