"""The LoRA adapters that are on the device, each in a slot of the same few arrays."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from maxtext_vllm.lora.method import LORA, LoraStacks
from maxtext_vllm.utils.placement import moved

if TYPE_CHECKING:
    from maxtext_vllm.runtime.weights.weight_preparer import ServingSpec, WeightPreparer

type LayerStacks = dict[str, Any]
type Factors = Mapping[str, tuple[np.ndarray, np.ndarray]]
"""Maps a kernel's path to A `[inputs, rank]` and B `[rank, outputs]`. Its update is A @ B."""


@dataclasses.dataclass(frozen=True)
class LoraLimits:
    slots: int
    ranks: Mapping[str, int]  # The most for each kernel that may be adapted, by its path.
    serves_base: bool = True  # Whether a step may have no adapter.


def can_adapt(path: str, spec: "ServingSpec") -> bool:
    """Returns whether a LoRA can be served on this weight.

    It cannot on routed experts, on what lies outside the layers, or on a weight that a layer reads
    directly rather than through a `LinearMethod`.
    """
    in_layer = "layers" in path.split("/")[1]
    return in_layer and spec.matrices is not None and not spec.matrices.grouped


class LoraSlots:
    def __init__(self, preparer: "WeightPreparer", limits: LoraLimits) -> None:
        self._preparer = preparer
        self._limits = limits
        self._specs = [self._adapted_specs(index) for index in range(len(preparer.config.layers))]
        self.free()

    def free(self) -> None:
        self._layers: list[LayerStacks] = []
        # The least recently used comes first.
        self._slots: collections.OrderedDict[str, int] = collections.OrderedDict(
            (f"empty {slot}", slot) for slot in range(self._limits.slots)
        )

    @property
    def layers(self) -> list[LayerStacks]:
        """Returns each layer's LoRA stacks, to go beside its weights. The first use makes them."""
        if not self._layers:
            self._layers = [self._zeros(specs) for specs in self._specs]
        return self._layers

    def make_abstract(self) -> None:
        """Gives the slots only shapes, for devices that are absent."""

        def shape(array: np.ndarray, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
            sizes = self._limits.slots, *array.shape[1:]
            return jax.ShapeDtypeStruct(sizes, array.dtype, sharding=sharding)

        self._layers = [
            {name: self._placed(spec, {}, shape) for name, spec in specs.items()}
            for specs in self._specs
        ]

    @property
    def nbytes(self) -> int:
        """Returns the bytes that the slots take on each device, without making them."""

        def size(array: np.ndarray, sharding: NamedSharding) -> int:
            return math.prod(sharding.shard_shape(array.shape)) * array.itemsize

        sizes = [self._placed(spec, {}, size) for specs in self._specs for spec in specs.values()]
        return self._limits.slots * int(sum(jax.tree.leaves(sizes)))

    def activate(self, adapters: Mapping[str, Callable[[], Factors]]) -> dict[str, int]:
        """Returns a slot for each of one step's adapters, and loads those that have none yet."""
        assert len(adapters) <= self._limits.slots, "more adapters than slots"
        for key in adapters.keys() & self._slots.keys():
            self._slots.move_to_end(key)
        for key in [key for key in adapters if key not in self._slots]:
            factors = adapters[key]()  # First, so that a failure costs no slot.
            _, slot = self._slots.popitem(last=False)
            self._write(slot, factors)
            self._slots[key] = slot
        return {key: self._slots[key] for key in adapters}

    def warm_up(self) -> None:
        self.activate({"warm-up": dict})

    def _adapted_specs(self, index: int) -> dict[str, "ServingSpec"]:
        """Returns the specs of a layer's adaptable matrices, by their stacks' names within it."""
        return {
            name + LORA: spec
            for name, spec in self._preparer.layer_specs(index).items()
            if not self._limits.ranks.keys().isdisjoint(spec.paths)
        }

    def _zeros(self, specs: Mapping[str, "ServingSpec"]) -> LayerStacks:
        def zeros(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
            return jnp.zeros((self._limits.slots, *array.shape[1:]), array.dtype, device=sharding)

        return {name: self._placed(spec, {}, zeros) for name, spec in specs.items()}

    def _write(self, slot: int, factors: Factors) -> None:
        layers = self.layers
        for index, specs in enumerate(self._specs):
            new = {name: self._placed(s, factors, moved) for name, s in specs.items()}
            layers[index] = _with_slot(layers[index], new, np.int32(slot))

    def _placed(self, spec: "ServingSpec", factors: Factors, place: Any) -> LoraStacks:
        plan = self._preparer.plan
        sides = zip(*(self._padded(path, factors) for path in spec.paths), strict=True)
        placed = []
        for arrays, partition in zip(sides, LoraStacks.specs(plan.spec(spec.axes)), strict=True):
            placed.append([place(array, NamedSharding(plan.mesh, partition)) for array in arrays])
        return LoraStacks(*placed)

    def _padded(self, path: str, factors: Factors) -> tuple[np.ndarray, ...]:
        """Returns one slot of a kernel's stacks: A and B, padded, and the adapter's own rank.

        KV heads are repeated as the kernel's are.
        """
        preparer = self._preparer
        declared = preparer.declared[path]
        matrices = preparer.specs[path].matrices
        assert matrices is not None
        inputs = declared.shape[: matrices.input_axes]
        outputs = declared.shape[matrices.input_axes :]
        rank = self._limits.ranks.get(path, 1)
        a = np.zeros((1, rank, math.prod(inputs)), preparer.dtype)
        b = np.zeros((1, rank, *outputs), preparer.dtype)
        used = 0
        if path in factors:
            given_a, given_b = factors[path]
            used = len(given_b)
            a[0, :used] = given_a.T
            b[0, :used] = given_b.reshape(used, *outputs)
        axes = None, None, *declared.logical_axes[matrices.input_axes :]
        b = preparer.plan.resized(b, axes, np)
        return a, b.reshape(1, rank, -1), np.array([used], np.int32)


@functools.partial(jax.jit, donate_argnums=0)
def _with_slot(stacks: LayerStacks, new: LayerStacks, slot: jax.Array) -> LayerStacks:
    def write(stack: jax.Array, one: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(stack, one, slot, axis=0)

    written: LayerStacks = jax.tree.map(write, stacks, new)
    return written
