"""Sorts the leaves of a trainer's state by what they are."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from maxtext_vllm.compat.qwix import quantized as qwix_quantized
from maxtext_vllm.errors import WeightsError
from maxtext_vllm.format_version import check_marker
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.model.transformer import EMBEDDING, HF_CONVENTION, MODEL_CONFIG
from maxtext_vllm.weights.lora import qwix_lora
from maxtext_vllm.weights.maxtext.stacking import tree_path

WHAT = "The trainer's state"


@dataclasses.dataclass
class TrainerState:
    """A state's arrays by path, and what it says about itself."""

    weights: dict[str, Any] = dataclasses.field(default_factory=dict)
    adapters: dict[str, Any] = dataclasses.field(default_factory=dict)
    quantized: dict[str, Any] = dataclasses.field(default_factory=dict)  # Codes and scales.
    config: ModelConfig | None = None
    marked: bool = False
    has_rngs: bool = False
    foreign: bool = False  # Its variables are not ours.
    param_paths: set[str] = dataclasses.field(default_factory=set)

    @classmethod
    def of(cls, state: Any) -> "TrainerState":
        state = nnx.state(state) if isinstance(state, nnx.Module) else state
        if not isinstance(state, Mapping):
            raise WeightsError(f"{WHAT} must be an nnx.State or a dict, not {type(state)}.")
        leaves = cls()
        for keys, leaf in _walk(state, ()):
            if isinstance(leaf, nnx.RngState) or "rngs" in keys:
                leaves.has_rngs = True
            elif not isinstance(leaf, nnx.Intermediate | nnx.Cache) and (path := tree_path(keys)):
                leaves._add(path, leaf)
        return leaves

    @property
    def holds_only_adapters(self) -> bool:
        return bool(self.adapters) and not self.weights and not self.quantized

    def _add(self, path: str, leaf: Any) -> None:
        if isinstance(leaf, nnx.Param):
            self.param_paths.add(path)
        if isinstance(leaf, nnx.Variable):
            if path == EMBEDDING:
                self.config = leaf.get_metadata().get(MODEL_CONFIG)
                self.foreign = self.config is None
            leaf = leaf.get_value()
        if not isinstance(leaf, jax.Array | np.ndarray):
            raise WeightsError(f"{path} in the trainer's state is a {type(leaf)}, not an array.")
        is_part = qwix_quantized.is_part(path)
        is_float = jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype.itemsize > 1
        if not is_float and not is_part:
            raise WeightsError(f"{path} is {leaf.dtype}: a quantized state cannot be synced.")
        if isinstance(leaf, jax.Array) and leaf.is_deleted():
            raise WeightsError(f"{path} has been donated or deleted. Sync the current state.")
        if path == HF_CONVENTION:
            check_marker(leaf, WHAT)
            self.marked = True
            return
        home = self.adapters if qwix_lora.is_adapter(path) else self.weights
        if is_part:
            home = self.quantized
        if path in home:
            raise WeightsError(f"{WHAT} holds {path} twice. Sync one model's state.")
        home[path] = leaf


def _walk(node: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if not isinstance(node, Mapping):
        yield from [(keys, node)] if node is not None else []
        return
    for key, child in node.items():
        parts = map(str, key) if isinstance(key, tuple) else str(key).split("/")
        yield from _walk(child, (*keys, *parts))
