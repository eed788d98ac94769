"""Weights from a trainer's live state: this package's model, with LoRA or not, or MaxText's own.

Tunix sends a whole state, only the `nnx.Param`s, or only the LoRA parameters. Which it is follows
from what the state holds, and the whole of it is checked as that kind before a tensor is read.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from maxtext_vllm.architecture import ModelConfig
from maxtext_vllm.config import Config
from maxtext_vllm.errors import WeightsError
from maxtext_vllm.format_version import check_marker
from maxtext_vllm.source import model_shapes
from maxtext_vllm.transformer import EMBEDDING, HF_CONVENTION, MODEL_CONFIG
from maxtext_vllm.weights import fusion, lora
from maxtext_vllm.weights.matching import require_match
from maxtext_vllm.weights.maxtext import as_maxtext_runs_it, sized, with_stored_vocab
from maxtext_vllm.weights.stacking import (
    VOCAB_AXES,
    is_router_bias,
    is_scanned,
    match_tree,
    tree_path,
)

_WHAT = "The trainer's state"


@dataclasses.dataclass
class _Leaves:
    """A state's arrays by path, and what it says about itself."""

    weights: dict[str, Any] = dataclasses.field(default_factory=dict)
    adapters: dict[str, Any] = dataclasses.field(default_factory=dict)
    config: ModelConfig | None = None
    marked: bool = False
    has_rngs: bool = False
    foreign: bool = False  # Its variables are not ours.
    param_paths: set[str] = dataclasses.field(default_factory=set)

    @classmethod
    def of(cls, state: Any) -> "_Leaves":
        state = nnx.state(state) if isinstance(state, nnx.Module) else state
        if not isinstance(state, Mapping):
            raise WeightsError(f"{_WHAT} must be an nnx.State or a dict, not {type(state)}.")
        leaves = cls()
        for keys, leaf in _walk(state, ()):
            if isinstance(leaf, nnx.RngState) or "rngs" in keys:
                leaves.has_rngs = True
            elif not isinstance(leaf, nnx.Intermediate | nnx.Cache) and (path := tree_path(keys)):
                leaves._add(path, leaf)
        return leaves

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
        if not jnp.issubdtype(leaf.dtype, jnp.floating) or leaf.dtype.itemsize < 2:
            raise WeightsError(f"{path} is {leaf.dtype}: a quantized state cannot be synced.")
        if isinstance(leaf, jax.Array) and leaf.is_deleted():
            raise WeightsError(f"{path} has been donated or deleted. Sync the current state.")
        if path == HF_CONVENTION:
            check_marker(leaf, _WHAT)
            self.marked = True
            return
        home = self.adapters if lora.is_adapter(path) else self.weights
        if path in home:
            raise WeightsError(f"{_WHAT} holds {path} twice. Sync one model's state.")
        home[path] = leaf


def _walk(node: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if not isinstance(node, Mapping):
        yield from [(keys, node)] if node is not None else []
        return
    for key, child in node.items():
        parts = map(str, key) if isinstance(key, tuple) else str(key).split("/")
        yield from _walk(child, (*keys, *parts))


class LiveWeights:
    """A `Source`. With only `nnx.Param`s it leaves out the router bias, which keeps its value.

    Args:
        state: What the trainer sent.
        served: The model as it is now. The state may turn out to be in another convention.
        actor: The trainer's model, which has LoRA's scale and base weights.
        settings: `model_name` and the like, for a state of MaxText's own model.
    """

    def __init__(
        self, state: Any, served: ModelConfig, actor: nnx.Module | None, settings: Config
    ) -> None:
        leaves = _Leaves.of(state)
        if leaves.adapters and not leaves.weights and actor is not None:
            leaves = dataclasses.replace(_Leaves.of(actor), adapters=leaves.adapters)
        self._weights = leaves.weights
        self._adapters = leaves.adapters
        self._scales = lora.scales(actor, self._adapters)
        shapes = {path: array.shape for path, array in self._weights.items()}
        if not shapes and not self._adapters:
            raise WeightsError(
                f"{_WHAT} is empty. Missing: every weight. Tunix sends that with offload_to_cpu, "
                "which vLLM rollouts do not support."
            )
        signs = leaves.foreign, leaves.has_rngs, is_scanned(shapes), settings.model_name
        from_maxtext = not leaves.config and any(signs)
        self.says_its_form = bool(leaves.config or leaves.marked or from_maxtext)
        self.config = leaves.config or served
        if leaves.marked and self.config.convention != "huggingface":
            raise WeightsError(
                f"{_WHAT} has transformers' form of the weights, and the sampler MaxText's. Send "
                "`nnx.state(model)` itself, whose variables say what the model is."
            )
        if from_maxtext and not leaves.marked and served.convention != "maxtext":
            known = with_stored_vocab(served, shapes)
            keys = settings.architecture
            self.config = as_maxtext_runs_it(known, {}, settings.model_name, keys, shapes)
        self._settings = settings.architecture
        theirs = self.config.vocab
        # A head that was trained apart is served, though config.json ties it.
        tied = served.vocab.tied and theirs.tied
        vocab = dataclasses.replace(served.vocab, stored=theirs.stored, tied=tied)
        served = dataclasses.replace(served, vocab=vocab)
        self._stacks = match_tree(
            served,
            shapes,
            _WHAT,
            scan_axis=settings.architecture.get("param_scan_axis"),
            bias_is_param=any(is_router_bias(served, path) for path in leaves.param_paths),
            bias_optional=not (leaves.marked or leaves.has_rngs),
        )
        if self.config.convention != "maxtext" or leaves.config:  # Only MaxText pads.
            tables = {path: shapes[path] for path in VOCAB_AXES if path in shapes}
            require_match(tables, {path: model_shapes(served)[path] for path in tables}, _WHAT)
        stored = (path for stack in self._stacks.values() for path in stack.paths)
        self.paths = {part for path in stored for part in fusion.parts(path)}

    def tensors(self) -> Iterator[tuple[str, Any]]:
        """On the trainer's devices, one stored array at a time."""
        shapes = model_shapes(self.config)
        for name in sorted(self._stacks, key=lambda name: -math.prod(self._weights[name].shape)):
            stack = self._stacks[name]
            array = self._weights[name]
            if name in self._scales:
                a, b = (self._adapters[name + suffix] for suffix in lora.SUFFIXES)
                array = lora.merged(array, a, b, self._scales[name])
            if name in VOCAB_AXES and array.shape[VOCAB_AXES[name]] != self.config.vocab.size:
                array = _sized(name, array, self.config.vocab.size)
            layers = _unstack(array, stack.axes) if stack.axes else [array]
            for path in reversed(stack.paths):
                yield from fusion.split(path, layers.pop(), shapes, self._settings)


_sized = jax.jit(sized, static_argnums=(0, 2))


@functools.partial(jax.jit, static_argnums=1)
def _unstack(array: jax.Array, axes: tuple[int, ...]) -> list[jax.Array]:
    layers = [array]
    for done, axis in enumerate(axes):
        layers = [layer for each in layers for layer in jnp.unstack(each, axis=axis - done)]
    return layers
