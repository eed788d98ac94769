"""Where weights come from, whatever their format."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, Protocol, runtime_checkable

import jax
from tqdm import tqdm

from maxtext_vllm.errors import ConfigError
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.model.layers.parameters import weights
from maxtext_vllm.model.transformer import Transformer
from maxtext_vllm.quant.coded import Layout
from maxtext_vllm.utils import host

type Shapes = Mapping[str, tuple[int, ...]]


class Source(Protocol):
    """A model's weights. Constructing one checks every name and shape; `tensors` reads them."""

    @property
    def config(self) -> ModelConfig:
        """Returns the model's config, with the convention that the tensors are in."""

    def tensors(self) -> Iterator[tuple[str, Any]]:
        """Yields each weight once, with its path in the model's tree.

        The largest come first, so that their copies are made while little else is in memory.
        """


@runtime_checkable
class QuantizedSource(Source, Protocol):
    """A `Source` with quantized weights, which its `tensors` decodes."""

    layouts: dict[str, Layout]
    """The layout of each weight that can be read as it is stored, by its path."""

    def coded_tensors(self, paths: Set[str]) -> Iterator[tuple[str, Any]]:
        """Yields what `tensors` does, but a `CodedMatrix` for each of these paths."""


@runtime_checkable
class LazySource(Source, Protocol):
    def lazy_tensors(self, coded: Set[str]) -> Iterator[tuple[str, Any]]:
        """Yields what `coded_tensors` does, but as `LazyTensor` or `LazyExperts` where it can."""


@functools.lru_cache(maxsize=8)
def model_shapes(config: ModelConfig) -> Shapes:
    """Returns every weight's shape by its path, largest first."""
    shapes = {path: variable.shape for path, variable in weights(Transformer(config)).items()}
    return dict(sorted(shapes.items(), key=lambda item: -math.prod(item[1])))


def parameter_count(config: ModelConfig) -> int:
    return sum(map(math.prod, model_shapes(config).values()))


def with_progress(
    source: Source,
    title: str,
    *,
    shown: bool = True,
    coded: Set[str] = frozenset(),
    lazy: bool = False,
) -> Iterator[tuple[str, Any]]:
    total = parameter_count(source.config)
    if lazy and isinstance(source, LazySource):
        tensors = source.lazy_tensors(coded)
    elif isinstance(source, QuantizedSource):
        tensors = source.coded_tensors(coded)
    else:
        tensors = source.tensors()
    with tqdm(
        desc=title, total=total, unit=" parameters", unit_scale=True, disable=not shown
    ) as bar:
        for path, tensor in tensors:
            yield path, tensor
            bar.update(tensor.size)
            del tensor  # Or it would live on while the next is read.


def device_memory(device: jax.Device) -> Mapping[str, int]:
    """Returns a device's memory statistics: none on a CPU, or on Pathways, where asking fails."""
    try:
        return device.memory_stats() or {}
    except (RuntimeError, ValueError):
        return {}


def free_memory(devices: Sequence[jax.Device]) -> float:
    """Returns the bytes that each of these local devices has left, or infinity if unknown."""
    if devices[0].platform == "cpu":
        return host.memory()[1] / len(devices)
    stats = map(device_memory, devices)
    return min(each.get("bytes_limit", math.inf) - each.get("bytes_in_use", 0) for each in stats)


def require_room(config: ModelConfig, itemsize: float, devices: list[jax.Device]) -> None:
    needed = parameter_count(config) * itemsize
    device = next(each for each in devices if each.process_index == jax.process_index())
    if limit := device_memory(device).get("bytes_limit"):
        room = limit * len(devices)
    elif device.platform == "cpu":
        room = host.memory()[0] * len({each.process_index for each in devices})
    else:
        return
    if needed > room:
        raise ConfigError(
            f"The weights need {needed / 2**30:,.1f} GiB, and there is {room / 2**30:,.1f} GiB of "
            "memory in all. Check the sizes in config.json, or use a 16-bit dtype or more devices."
        )
