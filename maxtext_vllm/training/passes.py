"""Takes one pack through the model and back, a layer at a time.

The host calls a program for each layer. So a model compiles in the time of one layer, and which
layers keep their activations can be decided for each pack, with no further program.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from maxtext_vllm.backends.paged import KVPages
from maxtext_vllm.model.blocks.block import Carry, apply_layers
from maxtext_vllm.model.layers.dense_context import DenseContext
from maxtext_vllm.training import head, stages
from maxtext_vllm.training.packing import Inputs, Targets
from maxtext_vllm.training.parts import ENDS, Gradients, Parts
from maxtext_vllm.training.programs import Programs, bytes_on_device, shape_of
from maxtext_vllm.training.samples import Scores
from maxtext_vllm.training.stages import Flow, Placement, Stage
from maxtext_vllm.utils.placement import moved


class _Layer(NamedTuple):
    """What the backward pass needs of one layer."""

    arguments: tuple[Any, Flow, DenseContext]
    residuals: stages.Residuals | None
    cache: Any  # The shape of the keys and values that it gave, if any.


class _Chunk(NamedTuple):
    sources: jax.Array
    inputs: head.Head
    softmax: head.Softmax


@dataclasses.dataclass
class Tape:
    """The record of a forward pass. Residuals are kept for as long as `room` bytes last."""

    room: float
    inputs: Any = None  # The embedding's.
    hidden: Any = None  # Only its shape.
    layers: list[_Layer] = dataclasses.field(default_factory=list)
    chunks: list[_Chunk] = dataclasses.field(default_factory=list)

    @property
    def nbytes(self) -> int:
        """Returns the bytes that it holds on a device: each layer's input, and the residuals."""
        layers = [(layer.arguments[1][0], layer.residuals, layer.cache) for layer in self.layers]
        return bytes_on_device((layers, self.chunks))

    @property
    def recomputed(self) -> int:
        return sum(layer.residuals is None for layer in self.layers)


@dataclasses.dataclass(frozen=True)
class Pass:
    """A model's passes over packs. `chunk` tokens reach the head at a time.

    A `dry` pass has shapes in place of arrays. It compiles all that a real one would run.
    """

    parts: Parts
    programs: Programs
    placement: Placement
    chunk: int
    dry: bool = False

    def forward(
        self, inputs: Inputs, targets: Targets, temperature: float, tape: Tape | None = None
    ) -> list[head.Softmax]:
        """Returns the scores of the targets, a chunk at a time."""
        hidden = self.hidden(inputs, tape)
        ends = self.parts.by_name[ENDS].arrays
        heat = self.everywhere(np.array(temperature, np.float32))
        chunks = []
        for sources, wanted in self.in_chunks(targets.sources, targets.tokens):
            own = head.Head(self.pick(hidden, sources), wanted, heat)
            softmax = self.programs(head.head, (self.stage(ENDS),), ends, own)
            chunks.append(_Chunk(sources, own, softmax))
        if tape is not None:
            tape.chunks = chunks
        return [chunk.softmax for chunk in chunks]

    def hidden(self, inputs: Inputs, tape: Tape | None = None) -> jax.Array:
        """Returns the last layer's output."""
        config = self.parts.config
        given = (inputs.tokens, inputs.images), inputs.batch
        embedded, batch = self._put(given, self.placement.of_pack)
        if config.reads_token_ids:
            batch = batch._replace(token_ids=embedded[0])
        contexts = [DenseContext(batch, self.parts.backend)] * len(config.layers)
        if inputs.experts is not None:
            by_layer = np.split(inputs.experts, len(config.layers), axis=2)
            forced = self._put(by_layer, self.placement.of_pack)
            contexts = [DenseContext(batch, self.parts.backend, each) for each in forced]
        ends = self.parts.by_name[ENDS].arrays
        carry, layer_inputs = self.programs(stages.embed, (self.stage(ENDS),), ends, *embedded)
        layers = [functools.partial(self._layer, index, tape) for index in range(len(contexts))]
        caches: list[KVPages | None] = [None] * len(layers)
        owners = config.cache_owners
        hidden = apply_layers(layers, carry, caches, owners, contexts, layer_inputs)[0].hidden
        if tape is not None:
            tape.inputs, tape.hidden = embedded, shape_of(hidden)
        return hidden

    def pick(self, hidden: jax.Array, sources: jax.Array) -> Any:
        return self.programs(stages.pick, (self.placement,), hidden, sources)

    def put_back(self, total: jax.Array, sources: jax.Array, picked: jax.Array) -> Any:
        """Adds the cotangent of what `pick` gave to `total`, which is used up."""
        arguments = total, sources, picked
        return self.programs(stages.pick_backward, (self.placement,), *arguments, donate=(0,))

    def _layer(
        self,
        index: int,
        tape: Tape | None,
        carry: Carry,
        cache: KVPages | None,
        context: DenseContext,
    ) -> Flow:
        name = self.parts.config.blocks[index]
        arguments = self.parts.by_name[name].arrays, (carry, cache), context
        static = (self.stage(name, index),)
        flow: Flow
        residuals = None
        if tape is not None and tape.room > 0:
            flow, residuals = self.programs(stages.layer_with_residuals, static, *arguments)
            tape.room -= bytes_on_device(residuals)
        else:
            flow = self.programs(stages.layer, static, *arguments)
        if tape is not None:
            tape.layers.append(_Layer(arguments, residuals, jax.tree.map(shape_of, flow[1])))
        return flow

    def backward(self, tape: Tape, cotangents: Scores, gradients: Gradients) -> None:
        """Adds to `gradients`, given a cotangent for each target. It empties the tape."""
        ends = self.parts.by_name[ENDS].arrays
        hidden = self.zeros(tape.hidden)
        for chunk, given in zip(tape.chunks, self.in_chunks(*cotangents), strict=True):
            arguments = ends, chunk.inputs, chunk.softmax, Scores(*given)
            picked = self._accumulate(gradients, head.head_backward, ENDS, None, *arguments)
            hidden = self.put_back(hidden, chunk.sources, picked)
        self.hidden_backward(tape, hidden, gradients)

    def _accumulate(
        self,
        gradients: Gradients,
        stage: Callable[..., Any],
        name: str,
        index: int | None,
        *rest: Any,
    ) -> Any:
        static = (self.stage(name, index),)
        gradients[name], earlier = self.programs(stage, static, gradients[name], *rest, donate=(0,))
        return earlier

    def hidden_backward(self, tape: Tape, hidden: jax.Array, gradients: Gradients) -> None:
        """Adds to `gradients`, given the cotangent of the last layer's output."""
        config = self.parts.config
        ends = self.parts.by_name[ENDS].arrays
        accumulate = functools.partial(self._accumulate, gradients)
        caches: dict[int, KVPages | None] = {}
        layer_inputs = []
        selection = self.zeros(tape.layers[-1].arguments[1][0].selection)
        for index, owner in reversed(list(enumerate(config.cache_owners))):
            layer = tape.layers.pop()
            cache = caches[owner] if owner in caches else self.zeros(layer.cache)
            later = Carry(hidden, selection=selection), cache
            operands = layer.arguments, layer.residuals, later
            earlier, caches[owner] = accumulate(
                stages.layer_backward, config.blocks[index], index, *operands
            )
            hidden = earlier.hidden
            layer_inputs += [] if earlier.layer_input is None else [earlier.layer_input]
        if gradients[ENDS]:
            embedded = hidden, layer_inputs[::-1]
            accumulate(stages.embed_backward, ENDS, None, ends, tape.inputs, embedded)

    def zeros[T](self, like: T) -> T:
        shapes, structure = jax.tree.flatten(jax.tree.map(shape_of, like))
        if shapes:
            anchor = self.everywhere(np.zeros((), np.int32))
            shapes = self.programs(stages.zeros, (tuple(shapes),), anchor)
        filled: T = jax.tree.unflatten(structure, shapes)
        return filled

    def stage(self, name: str, index: int | None = None) -> Stage:
        part = self.parts.by_name[name]
        shardings = tuple(array.sharding for array in part.arrays.trained)
        layer = None if index is None else self.parts.config.layers[index]
        return Stage(part.structure, self.placement, shardings, layer)

    def everywhere(self, arrays: Any) -> Any:
        return self._put(arrays, NamedSharding(self.placement.mesh, PartitionSpec()))

    def in_chunks(self, *arrays: np.ndarray) -> Any:
        """Returns each chunk of the arrays, padded with zeros. There is always one."""
        starts = range(0, max(len(arrays[0]), 1), self.chunk)
        padded = [np.pad(array, (0, starts[-1] + self.chunk - len(array))) for array in arrays]
        chunks = [[array[start : start + self.chunk] for array in padded] for start in starts]
        return self._put(chunks, self.placement.of_tokens)

    def _put(self, arrays: Any, sharding: NamedSharding) -> Any:
        def shape(x: np.ndarray) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        if self.dry:
            return jax.tree.map(shape, arrays)
        if sharding.is_fully_addressable:
            return jax.device_put(arrays, sharding)
        return jax.tree.map(lambda array: moved(array, sharding), arrays)
