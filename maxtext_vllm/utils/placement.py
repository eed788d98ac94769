"""Puts arrays on a mesh, which may span hosts."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from maxtext_vllm.utils.lazy_tensor import Box, LazyTensor, box_of


def moved(array: Any, target: NamedSharding) -> jax.Array:
    """Places an array as `jax.device_put` does, but a device array never goes by way of the host.

    JAX sends it there unless each new shard is one of the old. So it is regrouped by a program.
    """
    if isinstance(array, LazyTensor):
        boxes = own_boxes(array.shape, target)
        return from_boxes(array.shape, target, dict(zip(boxes, array.read(boxes), strict=True)))
    if not isinstance(array, jax.Array):  # Across hosts, `device_put` would gather it to compare.
        return jax.make_array_from_callback(array.shape, target, array.__getitem__)
    source = array.sharding
    shape = array.shape
    if target.shard_shape(shape) == source.shard_shape(shape):
        return jax.device_put(array, target)
    if isinstance(source, NamedSharding):
        if np.array_equal(source.mesh.devices.ravel(), target.mesh.devices.ravel()):
            return _regrouped(target)(array)
        array = _regrouped(NamedSharding(source.mesh, PartitionSpec()))(array)
    return _regrouped(target)(jax.device_put(array, NamedSharding(target.mesh, PartitionSpec())))


def on_host(array: jax.Array | np.ndarray) -> np.ndarray:
    """Returns the whole of an array. If it spans hosts, every one of them must call this."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        assert isinstance(array.sharding, NamedSharding)
        array = _regrouped(NamedSharding(array.sharding.mesh, PartitionSpec()))(array)
    return np.asarray(array)


def own_boxes(shape: tuple[int, ...], sharding: NamedSharding) -> list[Box]:
    """Returns the boxes of the distinct shards on this host's devices."""
    indices = sharding.addressable_devices_indices_map(shape).values()
    return list(dict.fromkeys(box_of(index or (), shape) for index in indices))


def from_boxes(
    shape: tuple[int, ...], sharding: NamedSharding, shards: Mapping[Box, np.ndarray]
) -> jax.Array:
    return jax.make_array_from_callback(
        shape, sharding, lambda index: shards[box_of(index or (), shape)]
    )


def from_every_host(mesh: Mesh, values: np.ndarray) -> np.ndarray:
    """Returns a row for each device, with its host's `values`. Every host must call this."""
    as_bytes = values.view(np.uint8)  # JAX would cut 64 bits to 32.
    by_device = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    with jax.transfer_guard("allow"):
        rows = jax.make_array_from_callback(
            (mesh.size, len(as_bytes)), by_device, lambda index: as_bytes[None]
        )
        gathered = _regrouped(NamedSharding(mesh, PartitionSpec()))(rows)
        return np.asarray(gathered).view(values.dtype)


@functools.cache
def _regrouped(target: NamedSharding) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda array: array, out_shardings=target)
