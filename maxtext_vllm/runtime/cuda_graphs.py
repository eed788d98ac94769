"""Makes a forward pass one CUDA graph, whose layers the host can replay as they are.

The host rewrites each launch of a graph whose buffers have moved. A step's inputs and outputs are
new arrays, and XLA also uses outputs as scratch space, so the layers are kept away from both.
"""

import os

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array

_RECORDED = "xla_gpu_enable_command_buffer"
_BY_DEFAULT = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL"


def options(devices: int) -> dict[str, str]:
    """Returns XLA's options for recording collectives too, unless the user has chosen."""
    if devices == 1 or _RECORDED in os.environ.get("XLA_FLAGS", ""):
        return {}
    return {_RECORDED: f"{_BY_DEFAULT},COLLECTIVES"}


def copied_in(integers: Array, mesh: Mesh) -> Array:
    """Returns the same numbers, among each device's temporaries. XLA would drop a plain copy."""

    @jax.shard_map(mesh=mesh, in_specs=PartitionSpec(), out_specs=PartitionSpec())
    def through_longer(own: Array) -> Array:
        longer: Array = jax.lax.optimization_barrier(jnp.pad(own, (0, 1)))
        return longer[:-1]

    return through_longer(integers)


def reserved(
    integers: Array, hidden: jax.ShapeDtypeStruct, rows: int
) -> tuple[Array, Array, Array]:
    """Returns a step's integers, and room for two outputs: `hidden`, and `rows` of its rows.

    They exist before anything that uses the integers, so nothing else can be put in their place.
    """
    shapes = hidden.shape, (rows, hidden.shape[1])
    room = (jnp.zeros(shape, hidden.dtype) for shape in shapes)
    held: tuple[Array, Array, Array] = jax.lax.optimization_barrier((integers, *room))
    return held


def written(room: Array, value: Array) -> Array:
    """Returns `value`, in the buffer of `room`. XLA would drop an update of the whole at once."""
    return room.at[jnp.arange(len(room))].set(value, unique_indices=True, mode="promise_in_bounds")
