"""Each weight is declared once, by shape and logical axes. Modules start with no values."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

type Axes = tuple[str | None, ...]


class MoEBiasVar(nnx.Variable[jax.Array]):
    """DeepSeek's router bias. It only picks experts, so it has no gradient and is no `Param`."""


class Tid2EidVar(MoEBiasVar):
    """DeepSeek V4's table of each token's experts, as floats. It too is never trained."""


def declare(
    shape: tuple[int, ...],
    axes: Axes,
    kind: type[nnx.Variable[Any]] = nnx.Param,
    *,
    float32: bool = False,
) -> nnx.Variable[Any]:
    """Returns a weight that has a shape and logical axes, and no value yet.

    `float32` is for a small weight that must not be rounded with the rest.
    """
    exact = {"float32": True} if float32 else {}
    return kind(jax.ShapeDtypeStruct(shape, jnp.float32), logical_axes=axes, **exact)


def stays_float32(variable: nnx.Variable[Any]) -> bool:
    return isinstance(variable, MoEBiasVar) or "float32" in variable.get_metadata()


def weights(module: nnx.Module) -> dict[str, nnx.Variable[Any]]:
    """Returns a module's weights by their paths in MaxText's tree, such as `mlp/wo/kernel`."""
    return {
        "/".join(map(str, path)): node
        for path, node in nnx.iter_graph(module)
        if isinstance(node, nnx.Param | MoEBiasVar) and not isinstance(node, nnx.LoRAParam)
    }


def fill[M: nnx.Module](module: M, values: Mapping[str, Any]) -> M:
    """Gives every weight its value: an array, or a serving form that its layer understands."""
    for path, variable in weights(module).items():
        variable.set_raw_value(values[path])
    return module
