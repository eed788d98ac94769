"""What wrote some weights, as far as their recorded sharding tells."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any

from jax.sharding import NamedSharding

_CONVERTERS_AXIS = "checkpoint_sharding_axis"


@dataclasses.dataclass(frozen=True)
class Origin:
    """The mesh or the converter that wrote some weights.

    `mesh` has each axis's size, and is empty if none is known. `converted` weights were written by
    a converter, and so by no run.
    """

    mesh: Mapping[str, int]
    converted: bool = False

    @classmethod
    def of_arrays(cls, arrays: Iterable[Any]) -> "Origin":
        shardings = (getattr(array, "sharding", None) for array in arrays)
        named = (each for each in shardings if isinstance(each, NamedSharding))
        return cls(next((dict(each.mesh.shape) for each in named), {}))

    @classmethod
    def of_checkpoint(cls, shardings: Mapping[str, str], roots: set[str]) -> "Origin":
        """Infers the origin from Orbax's `_sharding` file and `roots`, the tree's first keys."""
        named = (each for each in map(json.loads, shardings.values()) if "axis_names" in each)
        mesh = next((dict(zip(s["axis_names"], s["shape"], strict=True)) for s in named), {})
        if roots == {"params", "step"} and mesh.keys() <= {_CONVERTERS_AXIS}:
            return cls({}, converted=True)
        return cls(mesh)

    @property
    def is_maxtext_run(self) -> bool:
        """Returns whether the mesh is MaxText's: only that has an `autoregressive` axis."""
        return "autoregressive" in self.mesh
