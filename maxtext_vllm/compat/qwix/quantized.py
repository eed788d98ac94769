"""The box that Qwix puts in place of a parameter that it quantizes, as QLoRA does.

`complete_boxes` can go when the box has `get_value` and a working `astype`, as a parameter's value
does. The rest can go when a state says how its codes are to be read.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax

from maxtext_vllm.compat.patch import patch

_PARTS = ("qvalue", "scale", "zero_point")


@functools.cache
def complete_boxes() -> None:
    from qwix import QArray
    from qwix._src.providers.boxed_param import WithAux

    @patch(WithAux, "astype")
    def cast(astype: Any, self: Any, dtype: Any) -> Any:
        if isinstance(self.array, QArray):
            return self.replace(array=self.value.array.astype(dtype))
        return astype(self, dtype)

    WithAux.get_value = lambda self: self.value


def is_part(path: str) -> bool:
    """Returns whether this leaf of a state is a weight's codes, scales or zero points."""
    return path.endswith(tuple(f"/array/{part}" for part in _PARTS))


def is_box(value: Any) -> bool:
    return type(value).__name__ == "WithAux" and hasattr(value.array, "qvalue")


def parts(path: str, box: Any) -> dict[str, Any]:
    """Returns the variables in the box at `path`, by their paths in a state."""
    found = {f"{path}/array/{part}": getattr(box.array, part) for part in _PARTS}
    return {name: variable for name, variable in found.items() if variable is not None}


@dataclasses.dataclass(frozen=True)
class Quantized:
    array: Any  # A `qwix.QArray`.

    @classmethod
    def of(cls, path: str, box: Any, leaves: Mapping[str, Any]) -> "Quantized":
        """Wraps a state's leaves, so that they are read as those of the box at `path` are."""
        values = {name.rpartition("/")[2]: leaves[name] for name in parts(path, box)}
        return cls(box.array.replace(**values))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)


def dequantized(weight: Quantized) -> jax.Array:
    import qwix

    with jax.transfer_guard_host_to_device("allow"):  # The table of NF4's sixteen values.
        array: jax.Array = jax.jit(qwix.dequantize)(weight.array)
    return array
