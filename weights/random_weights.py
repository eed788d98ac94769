"""Random weights: for benchmarks, and for a rollout that is about to be synced."""

import functools
import math
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.source import Shapes, model_shapes

_DEVIATION = 0.02


class RandomWeights:
    """A `Source` of random weights, which is never a fallback for missing ones.

    An accelerator makes its own, far sooner than the host could send them.
    """

    def __init__(self, config: ModelConfig, dtype: DTypeLike, seed: int = 0) -> None:
        self.config = config
        self._dtype = jnp.dtype(dtype)
        self._seed = seed

    def tensors(self) -> Iterator[tuple[str, Any]]:
        unit_scale = 1 - self.config.vocab.norm.offset
        return random_tensors(model_shapes(self.config), self._dtype, self._seed, unit_scale)


def random_tensors(
    shapes: Shapes, dtype: jnp.dtype, seed: int = 0, unit_scale: float = 1.0
) -> Iterator[tuple[str, Any]]:
    make = _on_host if jax.default_backend() == "cpu" or jax.process_count() > 1 else _on_device
    for path, shape in shapes.items():
        if path.endswith("/scale"):
            yield path, np.full(shape, unit_scale, dtype)
        elif path.endswith("/tid2eid"):  # Each token's experts differ, and all exist.
            yield path, np.broadcast_to(np.arange(shape[1], dtype=np.float32), shape)
        else:
            yield path, make(np.array([seed, zlib.crc32(path.encode())], np.uint32), shape, dtype)


def _on_host(seeds: np.ndarray, shape: tuple[int, ...], dtype: jnp.dtype) -> np.ndarray:
    """Repeats a random run of prime length, which is far quicker and as good for these uses."""
    rng = np.random.default_rng(seeds)
    run = rng.standard_normal(min(math.prod(shape), 100_003), np.float32) * _DEVIATION
    return np.resize(run.astype(dtype), shape)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _on_device(seeds: np.ndarray, shape: tuple[int, ...], dtype: jnp.dtype) -> jax.Array:
    key = jax.random.wrap_key_data(jnp.asarray(seeds), impl="threefry2x32")
    return (jax.random.normal(key, shape) * _DEVIATION).astype(dtype)
