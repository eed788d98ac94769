"""A tower's parameters: an entry, layers of the decoder's own kind, and projectors."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from maxtext_vllm.model.blocks import make_block
from maxtext_vllm.model.layers.parameters import weights
from maxtext_vllm.model.vision.architecture import TowerConfig
from maxtext_vllm.model.vision.entries import Entry, Gemma4Entry, Llama4Entry, QwenEntry
from maxtext_vllm.model.vision.projectors import Gemma3Projector, Gemma4Projector, Projector

_PARTS: dict[str, tuple[type[Entry], Any]] = {
    "idefics3": (Entry, Projector),
    "gemma3": (Entry, Gemma3Projector),
    "gemma4": (Gemma4Entry, Gemma4Projector),
    "qwen3_vl": (QwenEntry, Projector),
    "llama4": (Llama4Entry, Projector),
}


class Tower(nnx.Module):
    def __init__(self, config: TowerConfig) -> None:
        self.config = config
        entry, projector = _PARTS[config.kind]
        self.entry = entry(config)
        self.projector = projector(config)
        for index in range(config.depth):
            setattr(self, f"layers_{index}", make_block(config.layer))
        for index in range(len(config.deepstack_layers)):
            setattr(self, f"deepstack_{index}", Projector(config, norms_joined=True))

    @classmethod
    def without_layers(cls, config: TowerConfig) -> "Tower":
        return cls(dataclasses.replace(config, depth=0))

    def project(
        self,
        outputs: Sequence[Float[Array, "patches embed"]],
        squares: Int[Array, "tokens members"],
        count: Array,
    ) -> Float[Array, "tokens width"]:
        """Returns the decoder's rows, from the last layer's output and then the deepstack's."""
        deepstack = (getattr(self, f"deepstack_{index}") for index in range(len(outputs) - 1))
        pairs = zip((self.projector, *deepstack), outputs, strict=True)
        return jnp.concatenate([each(x[squares], count) for each, x in pairs], axis=1)


class TowerSource(Protocol):
    """A tower's weights. Constructing one checks every name and shape; `tensors` reads them."""

    @property
    def config(self) -> TowerConfig: ...

    def tensors(self) -> Iterator[tuple[str, Any]]: ...


@functools.lru_cache(maxsize=8)
def tower_shapes(config: TowerConfig) -> Mapping[str, tuple[int, ...]]:
    return {path: variable.shape for path, variable in weights(Tower(config)).items()}
