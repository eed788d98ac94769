"""Where weights come from, whatever their format."""

import functools
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
from jax.typing import DTypeLike
from tqdm import tqdm

from maxtext_vllm.architecture import ModelConfig
from maxtext_vllm.errors import WeightsError
from maxtext_vllm.layers.parameters import weights
from maxtext_vllm.transformer import Transformer

type Shapes = Mapping[str, tuple[int, ...]]


class Source(Protocol):
    """Constructing one checks every name and shape; `tensors` does the long work."""

    @property
    def config(self) -> ModelConfig:
        """With the convention that the tensors are in."""

    def tensors(self) -> Iterator[tuple[str, Any]]:
        """Each weight once, by its path in the model's tree.

        Largest first, so that the copies made of it come while little else is in memory.
        """


@functools.lru_cache(maxsize=8)
def model_shapes(config: ModelConfig) -> Shapes:
    """Every weight's shape, largest first."""
    shapes = {path: variable.shape for path, variable in weights(Transformer(config)).items()}
    return dict(sorted(shapes.items(), key=lambda item: -math.prod(item[1])))


def parameter_count(config: ModelConfig) -> int:
    return sum(map(math.prod, model_shapes(config).values()))


def with_progress(source: Source, title: str, *, shown: bool = True) -> Iterator[tuple[str, Any]]:
    total = parameter_count(source.config)
    with tqdm(
        desc=title, total=total, unit=" parameters", unit_scale=True, disable=not shown
    ) as bar:
        for path, tensor in source.tensors():
            yield path, tensor
            bar.update(tensor.size)
            del tensor  # Or it would live on while the next is read.


def require_match(found: Shapes, expected: Shapes, what: str) -> None:
    """One error that names what is missing, extra and misshapen."""
    misshapen = (
        f"{name} is {list(found[name])}, not {list(shape)}"
        for name, shape in expected.items()
        if name in found and tuple(found[name]) != shape
    )
    faults = [
        _listed("Missing", expected.keys() - found.keys()),
        _listed("Unexpected", found.keys() - expected.keys()),
        _listed("Misshapen", misshapen),
    ]
    if any(faults):
        raise WeightsError(
            f"{what} does not fit the model.{''.join(faults)}\n"
            "Check that the weights and config.json are of the same model."
        )


def _listed(title: str, names: Iterable[str], most: int = 8) -> str:
    ordered = sorted(names)
    more = f"; and {len(ordered) - most} more" if len(ordered) > most else ""
    return f"\n  {title}: {'; '.join(ordered[:most])}{more}" if ordered else ""


class RandomWeights:
    """For benchmarks, and for a rollout that is about to be synced. Never a fallback."""

    def __init__(self, config: ModelConfig, dtype: DTypeLike, seed: int = 0) -> None:
        self.config, self._dtype, self._seed = config, dtype, seed

    def tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        for path, shape in model_shapes(self.config).items():
            if path.endswith("/scale"):
                yield path, np.full(shape, 1 - self.config.vocab.norm.offset, self._dtype)
                continue
            # A repeated run of prime length is far quicker to make, and as good for these uses.
            rng = np.random.default_rng([self._seed, zlib.crc32(path.encode())])
            run = rng.standard_normal(min(math.prod(shape), 100_003), np.float32) * 0.02
            yield path, np.resize(run.astype(self._dtype), shape)
