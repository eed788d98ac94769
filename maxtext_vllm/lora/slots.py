"""The LoRA adapters that are on the device, each in a slot of the same few arrays."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Set
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from maxtext_vllm.lora.method import LORA, stack_specs
from maxtext_vllm.utils.placement import moved

if TYPE_CHECKING:
    from maxtext_vllm.runtime.weights.weight_preparer import ServingSpec, WeightPreparer

type LayerStacks = dict[str, Any]
type Factors = Mapping[str, tuple[np.ndarray, np.ndarray]]
"""Maps a kernel's path to A `[inputs, rank]` and B `[rank, outputs]`. Its update is A @ B.

Those of routed experts have a first axis for the expert.
"""


@dataclasses.dataclass(frozen=True)
class LoraLimits:
    slots: int
    ranks: Mapping[str, int]  # The most for each kernel that may be adapted, by its path.
    serves_base: bool = True  # Whether a step may have no adapter.


def can_adapt(path: str, spec: "ServingSpec") -> bool:
    """Returns whether a weight is one of a layer's projections, which any LoRA may have room for.

    Those are not routed experts, nor a weight that a layer reads without a `LinearMethod`.
    """
    in_layer = "layers" in path.split("/")[1]
    return in_layer and spec.matrices is not None and not spec.matrices.grouped


class _Fused(NamedTuple):
    """The kernels that share their stacks, and the logical axes of the matrix that they form."""

    paths: tuple[str, ...]
    axes: tuple[str | None, ...]
    input_axes: int = 1
    grouped: bool = False


class LoraSlots:
    """The stacks come in parts: each layer's projections, each layer's experts, and the rest."""

    def __init__(self, preparer: "WeightPreparer", limits: LoraLimits) -> None:
        self._preparer = preparer
        self._limits = limits
        self._depth = len(preparer.config.layers)
        layers = [self._in_layer(index) for index in range(self._depth)]
        inner = {path for layer in layers for each in layer.values() for path in each.paths}
        self._routed = {
            path
            for layer in layers
            for each in layer.values()
            if each.grouped
            for path in each.paths
        }
        self._parts = [
            {name: each for name, each in layer.items() if each.grouped == grouped}
            for grouped in (False, True)
            for layer in layers
        ]
        self._parts.append(
            {
                path + LORA: _Fused((path,), preparer.declaration(path).logical_axes)
                for path in limits.ranks.keys() - inner
            }
        )
        self.free()

    def free(self) -> None:
        self._made: list[LayerStacks] = []
        self._adapted: dict[int, Set[str]] = {}  # The paths that each slot has factors for.
        # The least recently used comes first.
        self._slots: collections.OrderedDict[str, int] = collections.OrderedDict(
            (f"empty {slot}", slot) for slot in range(self._limits.slots)
        )

    @property
    def _stacks(self) -> list[LayerStacks]:
        """Returns each part's stacks. The first use makes them."""

        def zeros(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
            return jnp.zeros((self._limits.slots, *array.shape[1:]), array.dtype, device=sharding)

        if not self._made:
            self._made = [self._placed(part, {}, zeros) for part in self._parts]
        return self._made

    def layers(self, slots: Any) -> list[LayerStacks]:
        """Returns the stacks to go beside each layer's weights, for tokens with these slots.

        The experts' are left out unless they are needed, since they rule out fused kernels.
        """
        stacks = self._stacks
        if not self.adapts(slots, self._routed):
            return stacks[: self._depth]
        return [stacks[index] | stacks[self._depth + index] for index in range(self._depth)]

    def outer(self, path: str) -> LayerStacks:
        """Returns the stacks of a weight outside the layers, or none if it has no room."""
        return {name: each for name, each in self._stacks[-1].items() if name == path + LORA}

    def adapts(self, slots: Any, paths: Set[str]) -> bool:
        """Returns whether any of these slots has factors for any of these paths."""
        return any(
            slot in slots for slot, own in self._adapted.items() if not own.isdisjoint(paths)
        )

    def make_abstract(self) -> None:
        """Gives the slots only shapes, for devices that are absent."""

        def shape(array: np.ndarray, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
            sizes = self._limits.slots, *array.shape[1:]
            return jax.ShapeDtypeStruct(sizes, array.dtype, sharding=sharding)

        self._made = [self._placed(part, {}, shape) for part in self._parts]

    @property
    def nbytes(self) -> int:
        """Returns the bytes that the slots take on each device, without making them."""

        def size(array: np.ndarray, sharding: NamedSharding) -> int:
            return math.prod(sharding.shard_shape(array.shape)) * array.itemsize

        sizes = [self._placed(part, {}, size) for part in self._parts]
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

    def _in_layer(self, index: int) -> dict[str, _Fused]:
        """Returns a layer's matrices that have room, by their stacks' names within it."""
        return {
            name + LORA: _Fused(
                spec.paths, spec.axes, *(spec.matrices[1:] if spec.matrices else ())
            )
            for name, spec in self._preparer.layer_specs(index).items()
            if not self._limits.ranks.keys().isdisjoint(spec.paths)
        }

    def _write(self, slot: int, factors: Factors) -> None:
        stacks = self._stacks
        has_experts = not self._routed.isdisjoint([*factors, *self._adapted.get(slot, ())])
        for index, part in enumerate(self._parts):
            # The experts' stacks are large, and mostly stay zeros.
            if any(has_experts or not each.grouped for each in part.values()):
                new = self._placed(part, factors, moved)
                stacks[index] = _with_slot(stacks[index], new, np.int32(slot))
        self._adapted[slot] = set(factors)

    def _placed(self, part: Mapping[str, _Fused], factors: Factors, place: Any) -> LayerStacks:
        plan = self._preparer.plan
        stacks = {}
        for name, fused in part.items():
            sides = zip(*(self._padded(path, fused, factors) for path in fused.paths), strict=True)
            specs = stack_specs(plan.spec(fused.axes))
            stacks[name] = specs._make(
                [place(array, NamedSharding(plan.mesh, spec)) for array in arrays]
                for arrays, spec in zip(sides, specs, strict=True)
            )
        return stacks

    def _padded(self, path: str, fused: _Fused, factors: Factors) -> tuple[np.ndarray, ...]:
        """Returns one slot of a kernel's stacks: A and B, padded, and the adapter's own rank.

        KV heads are repeated, and the vocabulary is padded, as the kernel's are.
        """
        preparer = self._preparer
        declared = preparer.declaration(path)
        rank = self._limits.ranks.get(path, 1)
        first_output = fused.grouped + fused.input_axes
        lead = 1, *declared.shape[: fused.grouped]
        given = factors.get(path)
        used = given[1].shape[-2] if given else 0

        def padded(factor: np.ndarray | None, span: slice) -> np.ndarray:
            sizes = declared.shape[span]
            array = np.zeros((*lead, rank, math.prod(sizes)), preparer.dtype)
            if factor is not None:
                array[..., :used, :] = factor
            axes = (None,) * (len(lead) + 1) + declared.logical_axes[span]
            resized = preparer.plan.resized(array.reshape(*lead, rank, *sizes), axes, np)
            return np.reshape(resized, (*lead, rank, -1))

        a = padded(given[0].mT if given else None, slice(int(fused.grouped), first_output))
        b = padded(given[1] if given else None, slice(first_output, None))
        return (a.mT, b) if fused.grouped else (a, b, np.array([used], np.int32))


@functools.partial(jax.jit, donate_argnums=0)
def _with_slot(stacks: LayerStacks, new: LayerStacks, slot: jax.Array) -> LayerStacks:
    def write(stack: jax.Array, one: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(stack, one, slot, axis=0)

    written: LayerStacks = jax.tree.map(write, stacks, new)
    return written
