"""From MaxText's logical axes to the axes of a mesh."""

import math

from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from maxtext_vllm.layers.parameters import Axes

# MaxText's trainer calls the tensor axis `tensor`, its vLLM mesh `model`, and Tunix `tp`.
_TENSOR = ("tensor", "model", "tp")
_RULES = {
    **dict.fromkeys(("vocab", "heads", "q_heads", "kv_heads", "mlp", "mlp_moe"), _TENSOR),
    **dict.fromkeys(("embed", "embed_attn", "embed_moe", "embed_vocab"), ("fsdp",)),
    "exp": ("expert",),
}


def sharding_for(mesh: Mesh, axes: Axes, shape: tuple[int, ...]) -> NamedSharding:
    """A dimension that its mesh axes do not divide is replicated."""
    spec = []
    for axis, size in zip(axes, shape, strict=True):
        names = tuple(name for name in _RULES.get(axis or "", ()) if name in mesh.shape)
        divides = size % math.prod(mesh.shape[name] for name in names) == 0
        spec.append(names if names and divides else None)
    # The layers leave the placing of activations to the compiler.
    auto = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
    return NamedSharding(auto, PartitionSpec(*spec))
