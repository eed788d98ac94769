"""Weights from a trainer's live state: this package's model, MaxText's or Tunix's own.

Tunix sends a whole state, only the `nnx.Param`s, or only the LoRA parameters. Which it is follows
from what the state holds, and the whole of it is checked as that kind before a tensor is read.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from maxtext_vllm.compat.qwix import quantized as qwix_quantized
from maxtext_vllm.config import Config
from maxtext_vllm.errors import WeightsError
from maxtext_vllm.lora.slots import LoraLimits
from maxtext_vllm.lora.unmerged import UnmergedLora
from maxtext_vllm.model.architecture import ModelConfig
from maxtext_vllm.model.transformer import EMBEDDING
from maxtext_vllm.quant.coded import Layout
from maxtext_vllm.source import Shapes, model_shapes
from maxtext_vllm.utils.placement import on_host
from maxtext_vllm.weights.lora import qwix_lora
from maxtext_vllm.weights.matching import require_match
from maxtext_vllm.weights.maxtext import fusion
from maxtext_vllm.weights.maxtext.checkpoint import (
    as_maxtext_runs_it,
    require_only_padding,
    sized,
    with_stored_vocab,
)
from maxtext_vllm.weights.maxtext.origin import Origin
from maxtext_vllm.weights.maxtext.stacking import (
    VOCAB_AXES,
    Stack,
    is_router_bias,
    is_scanned,
    match_tree,
)
from maxtext_vllm.weights.trainer import tunix_models
from maxtext_vllm.weights.trainer.actor_lora import served_paths
from maxtext_vllm.weights.trainer.trainer_state import WHAT, TrainerState


class LiveWeights:
    """A trainer's state as a `Source`.

    With only `nnx.Param`s it leaves out the router bias, which keeps its value.

    Args:
        state: What the trainer sent.
        served: The model as it is now. The state may turn out to be in another convention.
        actor: The trainer's model, which has LoRA's scale and base weights, and may be Tunix's own.
        settings: `model_name` and the like, for a state of MaxText's own model.
        lora: The sampler's room for LoRA. What it takes is left to `unmerged_lora`.
    """

    def __init__(
        self,
        state: Any,
        served: ModelConfig,
        actor: nnx.Module | None,
        settings: Config,
        lora: LoraLimits | None = None,
    ) -> None:
        self.coded: dict[str, Layout] = {}  # A trainer's quantized weights are decoded.
        leaves = TrainerState.of(state)
        if leaves.holds_only_adapters and actor is not None:
            leaves = dataclasses.replace(TrainerState.of(actor), adapters=leaves.adapters)
        self._weights = leaves.weights | qwix_lora.quantized_weights(actor, leaves.quantized)
        self._adapters = leaves.adapters
        self._updates = qwix_lora.updates(actor, self._adapters)
        shapes = {path: array.shape for path, array in self._weights.items()}
        if not shapes and not self._adapters:
            raise WeightsError(
                f"{WHAT} is empty. Missing: every weight. Tunix sends that with offload_to_cpu, "
                "which vLLM rollouts do not support."
            )
        self._settings: Mapping[str, Any] = settings.architecture
        self._stacks: dict[str, Stack] = {}
        self._links: dict[str, tunix_models.Link] = {}
        if tunix_model := tunix_models.described(actor):
            self._match_tunix_tree(shapes, tunix_model[0], served)
        else:
            self._match_maxtext_tree(shapes, leaves, served, settings)
        self.lora_limits = lora
        room = set(lora.ranks if lora else ())
        self._unmerged = {
            name for name in self._updates if room.issuperset(served_paths(name, self._links))
        }

    def _match_tunix_tree(self, shapes: Shapes, trained: ModelConfig, served: ModelConfig) -> None:
        self._links = tunix_models.links(trained)
        require_match(shapes, {name: link.their_shape for name, link in self._links.items()}, WHAT)
        vocab = trained.vocab
        if vocab.tied and vocab.size < served.vocab.size:  # Tunix leaves out the ids for images.
            vocab = dataclasses.replace(vocab, size=served.vocab.size, stored=vocab.size)
        self.config = dataclasses.replace(trained, vocab=vocab, max_positions=served.max_positions)
        self.says_its_form = True
        self.paths = set(model_shapes(self.config))
        vocab = dataclasses.replace(served.vocab, tied=vocab.tied)
        expected = model_shapes(dataclasses.replace(served, vocab=vocab))
        require_match(model_shapes(self.config), expected, "The actor")

    def _match_maxtext_tree(
        self, shapes: Shapes, leaves: TrainerState, served: ModelConfig, settings: Config
    ) -> None:
        origin = Origin.of_arrays(leaves.weights.values())
        signs = leaves.foreign, leaves.has_rngs, is_scanned(shapes), settings.model_name
        from_maxtext = not leaves.config and any(signs)
        self.says_its_form = bool(leaves.config or leaves.marked or from_maxtext)
        self.config = leaves.config or served
        if leaves.marked and self.config.convention != "huggingface":
            raise WeightsError(
                f"{WHAT} has transformers' form of the weights, and the sampler MaxText's. Send "
                "`nnx.state(model)` itself, whose variables say what the model is."
            )
        if from_maxtext and not leaves.marked and served.convention != "maxtext":
            known = with_stored_vocab(served, shapes)
            keys = settings.architecture
            self.config = as_maxtext_runs_it(known, {}, settings.model_name, keys, shapes, origin)
        theirs = self.config.vocab
        # A head that was trained apart is served, though config.json ties it.
        tied = served.vocab.tied and theirs.tied
        vocab = dataclasses.replace(served.vocab, stored=theirs.stored, tied=tied)
        served = dataclasses.replace(served, vocab=vocab)
        self._stacks = match_tree(
            served,
            shapes,
            WHAT,
            scan_axis=settings.architecture.get("param_scan_axis"),
            bias_is_param=any(is_router_bias(served, path) for path in leaves.param_paths),
            bias_optional=not (leaves.marked or leaves.has_rngs),
        )
        if self.config.convention != "maxtext" or leaves.config:  # Only MaxText pads.
            tables = {path: shapes[path] for path in VOCAB_AXES if path in shapes}
            require_match(tables, {path: model_shapes(served)[path] for path in tables}, WHAT)
        else:
            require_only_padding(served, self._weights[EMBEDDING], self._settings)
        self._settings = fusion.with_head_order(
            self._settings, model_shapes(served), shapes, origin
        )
        stored = (path for stack in self._stacks.values() for path in stack.paths)
        self.paths = {part for path in stored for part in fusion.parts(path)}
        self.paths &= model_shapes(served).keys()

    def tensors(self) -> Iterator[tuple[str, Any]]:
        """Yields the weights on the trainer's devices, one stored array at a time."""
        shapes = model_shapes(self.config)
        names = self._links or self._stacks
        for name in sorted(names, key=lambda name: -math.prod(self._weights[name].shape)):
            if self._links:
                for path, array in self._links[name].split(self._merged(name)):
                    yield path, self._with_vocab(path, array)
                continue
            stack = self._stacks[name]
            array = self._with_vocab(name, self._merged(name))
            layers = _unstack(array, stack.axes) if stack.axes else [array]
            for path in reversed(stack.paths):
                yield from fusion.split(path, layers.pop(), shapes, self._settings)

    def unmerged_lora(self) -> UnmergedLora | None:
        """Returns a copy, on the host, of the LoRA that `tensors` leaves out.

        If the trainer's mesh spans hosts, every one of them must call this.
        """
        if not self.lora_limits:
            return None
        shapes = model_shapes(self.config)
        factors = {}
        for name in sorted(self._unmerged):  # Hosts must gather in one order.
            a, b = (on_host(each).astype(np.float32) for each in self._pair(name))
            for path, part in self._split_outputs(name, self._updates[name].scale * b, shapes):
                factors[path] = a.reshape(-1, len(b)), part.reshape(len(b), -1)
        return UnmergedLora(self.lora_limits, factors)

    def _split_outputs(self, name: str, b: np.ndarray, shapes: Shapes) -> Iterable[tuple[str, Any]]:
        """Splits a fused kernel's B among the kernels that it holds, which share its A."""
        paths = served_paths(name, self._links)
        if self._links or len(paths) == 1:
            return zip(paths, b.reshape(len(b), len(paths), -1).swapaxes(0, 1), strict=True)
        as_kernel = b.reshape(len(b), *self._weights[name].shape[1:])
        parts = {path: (len(b), *shapes[path][1:]) for path in paths}
        return fusion.split(name, as_kernel, parts, self._settings)

    def _pair(self, name: str) -> list[Any]:
        return [self._adapters[name + suffix] for suffix in qwix_lora.SUFFIXES]

    def _merged(self, name: str) -> Any:
        array = self._weights[name]
        if isinstance(array, qwix_quantized.Quantized):
            array = qwix_quantized.dequantized(array)
        if name not in self._updates or name in self._unmerged:
            return array
        a, b = self._pair(name)
        return qwix_lora.merged(array, a, b, *self._updates[name])

    def _with_vocab(self, path: str, array: Any) -> Any:
        size = self.config.vocab.size
        if path in VOCAB_AXES and array.shape[VOCAB_AXES[path]] != size:
            return _sized(path, array, size)
        return array


_sized = jax.jit(sized, static_argnums=(0, 2))


@functools.partial(jax.jit, static_argnums=1)
def _unstack(array: jax.Array, axes: tuple[int, ...]) -> list[jax.Array]:
    layers = [array]
    for done, axis in enumerate(axes):
        layers = [layer for each in layers for layer in jnp.unstack(each, axis=axis - done)]
    return layers
