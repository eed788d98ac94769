"""A model's serving weights, kept as the forward pass takes them."""

import functools
import logging
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Set
from typing import Any

import jax

from maxtext_vllm.errors import ConfigError
from maxtext_vllm.quant.base import LinearMethod, ServingMatrix
from maxtext_vllm.runtime.weights.weight_preparer import (
    NO_LAYOUTS,
    Layouts,
    ServingWeight,
    WeightPreparer,
)
from maxtext_vllm.source import QuantizedSource, Source, free_memory, require_room, with_progress

logger = logging.getLogger(__name__)

type Weights = MutableMapping[str, ServingWeight]


class _FlatWeights(MutableMapping[str, ServingWeight]):
    """A layer's weights, which keep their flattened form: `jit` would walk them in every step."""

    def __init__(self, weights: dict[str, ServingWeight]) -> None:
        self._weights = weights

    @functools.cached_property
    def flat(self) -> tuple[list[Any], Any]:
        leaves, structure = jax.tree.flatten(self._weights)
        return leaves, _interned(structure)

    def __getitem__(self, name: str) -> ServingWeight:
        return self._weights[name]

    def __setitem__(self, name: str, weight: ServingWeight) -> None:
        vars(self).pop("flat", None)
        self._weights[name] = weight

    def __delitem__(self, name: str) -> None:
        vars(self).pop("flat", None)
        del self._weights[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)


@functools.cache
def _interned[T](value: T) -> T:
    """Returns the first equal value, so that `jit` compares the two by their identity."""
    return value


jax.tree_util.register_pytree_node(
    _FlatWeights,
    operator.attrgetter("flat"),
    lambda structure, leaves: _FlatWeights(structure.unflatten(leaves)),
)


def coded_layouts(source: Source, preparer: WeightPreparer) -> Layouts:
    """Returns the layouts of the matrices that stay as stored, once their kernels are checked."""
    coded = preparer.matrices_of(source.layouts) if isinstance(source, QuantizedSource) else {}
    for layout in set(preparer.layouts(coded).values()):
        preparer.backend.check_layout(layout, preparer.dtype, preparer.plan.mesh.local_devices[0])
    return coded


def prepare_weights(source: Source, preparer: WeightPreparer, *, progress: bool = True) -> Weights:
    mesh = preparer.plan.mesh
    coded = coded_layouts(source, preparer)
    require_room(source.config, preparer.least_bytes_per_parameter(coded), list(mesh.devices.flat))
    if coded:
        codes = " and ".join(sorted({layout.code for layout in coded.values()}))
        logger.info("%d matrices stay in %s.", len(coded), codes)
    if count := sum(layout.input_block > 0 for layout in preparer.layouts(coded).values()):
        logger.info(
            "%d matrices take 8-bit activations, unless quantize_activations is false.", count
        )
    tensors = with_progress(
        source, "Loading weights", shown=progress, coded=coded.keys(), lazy=mesh.is_multi_process
    )
    weights = dict(preparer.prepare(tensors, coded))
    preparer.backend.weights_loaded(jax.tree.leaves(weights))
    return weights


def _bytes_on_each_device(weights: Any) -> int:
    return sum(
        math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
        for array in jax.tree.leaves(weights)
    )


class ServingWeights:
    """Holds a model's serving weights.

    `outer` has the embedding, the final norm and the head. `layers` has each layer's weights, by
    their names within it.
    """

    def __init__(self, preparer: WeightPreparer) -> None:
        self._preparer = preparer
        self._methods: dict[str, LinearMethod] = {}  # They outlast a sleep.
        self.outer: Weights = {}
        self.layers: list[Weights] = [_FlatWeights({}) for _ in range(preparer.depth)]
        self._homes: dict[str, tuple[Weights, str]] = {
            spec.name: (self.outer, spec.name) for spec in preparer.specs.values()
        }
        for index, home in enumerate(self.layers):
            self._homes |= {s.name: (home, name) for name, s in preparer.layer_specs(index).items()}

    @property
    def names(self) -> Iterable[str]:
        """Returns the names of all serving weights, whether they are held or not."""
        return self._homes.keys()

    @property
    def complete(self) -> bool:
        return len(self.outer) + sum(map(len, self.layers)) == len(self._homes)

    @property
    def nbytes(self) -> int:
        """Returns the bytes that the weights take on each device."""
        return _bytes_on_each_device((self.outer, self.layers))

    def by_name(self) -> Weights:
        return {name: home[key] for name, (home, key) in self._homes.items() if key in home}

    def can_keep(self, paths: Set[str]) -> bool:
        """Returns whether these parameters are held, and are fused with none but each other."""
        specs = [self._preparer.specs[path] for path in paths]
        held = self.by_name()
        return all(spec.name in held and paths >= set(spec.paths) for spec in specs)

    def update(self, weights: Mapping[str, ServingWeight]) -> None:
        for name, weight in weights.items():
            home, key = self._homes[name]
            home[key] = weight
            if isinstance(weight, ServingMatrix):
                self._methods[name] = weight.method

    def require_room(self, coded: Layouts) -> None:
        """Refuses new weights whose format needs more memory than is left.

        Floats are never rounded to a quantized checkpoint's format unasked: that would hide the
        trainer's updates from the sampler.
        """
        preparer = self._preparer
        layouts = preparer.layouts(coded)
        methods = self._methods.items()
        if all(preparer.method_of(preparer.specs[name], layouts) == old for name, old in methods):
            return
        needed = _bytes_on_each_device(preparer.abstract(preparer.weight_dtype, coded))
        room = self.nbytes + free_memory(preparer.plan.mesh.local_devices)
        if needed > room:
            raise ConfigError(
                f"The new weights are not quantized as the old ones are. They need "
                f"{needed / 2**30:,.1f} GiB on each device, where there is room for "
                f"{room / 2**30:,.1f} GiB. Send a quantized checkpoint, or start the engine with "
                "quantization=fp8 or int8, or with a smaller KV cache."
            )
        logger.info("The weights change their format, and now take %.2f GiB.", needed / 2**30)

    def sync(self, tensors: Iterable[tuple[str, Any]], coded: Layouts = NO_LAYOUTS) -> None:
        """Replaces weights, freeing each before its replacement is made, so memory never grows."""

        def making_room() -> Iterable[tuple[str, Any]]:
            for path, tensor in tensors:
                self.free([path])
                yield path, tensor

        for name, weight in self._preparer.prepare(making_room(), coded):
            self.update({name: weight})

    def free(self, paths: Iterable[str]) -> None:
        """Frees these parameters, and any that are fused with one of them."""
        for path in paths:
            home, key = self._homes[self._preparer.specs[path].name]
            home.pop(key, None)
