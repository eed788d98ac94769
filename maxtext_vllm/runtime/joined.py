"""Sends a step's many small arrays to the device as one, since each transfer has a fixed cost."""

import dataclasses
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Joined[T]:
    """A tree, with the host's int32 arrays end to end. The `others` have None in `shapes`."""

    integers: Any
    others: list[Any]
    tree: Any = dataclasses.field(metadata={"static": True})
    shapes: tuple[tuple[int, ...] | None, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, arrays: T) -> "Joined[T]":
        leaves, tree = jax.tree.flatten(arrays)
        joins = [isinstance(leaf, np.ndarray) and leaf.dtype == np.int32 for leaf in leaves]
        pairs = list(zip(leaves, joins, strict=True))
        return cls(
            np.concatenate(list(itertools.compress(leaves, joins)), axis=None),
            [leaf for leaf, join in pairs if not join],
            tree,
            tuple(leaf.shape if join else None for leaf, join in pairs),
        )

    def apart(self) -> T:
        sizes = [math.prod(shape) for shape in self.shapes if shape is not None]
        parts, others = iter(jax.lax.split(self.integers, sizes)), iter(self.others)
        leaves = (next(others) if s is None else jnp.reshape(next(parts), s) for s in self.shapes)
        arrays: T = jax.tree.unflatten(self.tree, leaves)
        return arrays
