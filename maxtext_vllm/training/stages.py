"""The programs of a training pass: the embedding and one layer, each both ways.

A backward stage adds to the gradients that it is given, and returns them.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float

from maxtext_vllm.backends import residuals
from maxtext_vllm.backends.paged import KVPages
from maxtext_vllm.model.architecture import LayerConfig
from maxtext_vllm.model.blocks.block import Block, Carry
from maxtext_vllm.model.layers.dense_context import DenseContext
from maxtext_vllm.model.transformer import Transformer
from maxtext_vllm.model.vision.architecture import MediaConfig
from maxtext_vllm.model.vision.merging import merged
from maxtext_vllm.training.parts import Arrays, Structure

type Flow = tuple[Carry, KVPages | None]
"""What a layer takes and gives, or the cotangents of that."""


class Placement(NamedTuple):
    """Which of the mesh's axes split a pack's rows, and which split each row's tokens."""

    mesh: Mesh
    row_axes: tuple[str, ...]
    token_axes: tuple[str, ...]

    @property
    def of_pack(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(self.row_axes, self.token_axes))

    @property
    def of_tokens(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec((*self.row_axes, *self.token_axes)))

    def pack[T](self, arrays: T) -> T:
        placed: T = jax.lax.with_sharding_constraint(arrays, self.of_pack)
        return placed


class Stage(NamedTuple):
    """What a program is compiled for, besides shapes."""

    structure: Structure
    placement: Placement
    shardings: tuple[NamedSharding, ...]  # Those of the trained arrays, and so of their gradients.
    layer: LayerConfig | None = None

    def add(self, gradients: list[Array], more: Sequence[Array]) -> list[Array]:
        sums = [total + each for total, each in zip(gradients, more, strict=True)]
        return list(map(jax.lax.with_sharding_constraint, sums, self.shardings))


def zeros(shapes: tuple[jax.ShapeDtypeStruct, ...], anchor: Array) -> list[Array]:
    """Returns zeros. `anchor` only says whether arrays are wanted, or shapes."""
    return [
        jax.lax.with_sharding_constraint(jnp.zeros(x.shape, x.dtype), x.sharding) for x in shapes
    ]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ImageRows:
    """What a tower gave, for the tokens at which it `is_given`."""

    rows: Float[Any, "rows length width"]
    is_given: Bool[Any, "rows length"]
    config: MediaConfig = dataclasses.field(metadata={"static": True})


def embed(
    stage: Stage, arrays: Arrays, tokens: Array, images: ImageRows | None
) -> tuple[Carry, list[Any]]:
    """Returns the first layer's input, and the layers' own inputs."""

    def both(ends: Transformer) -> tuple[Carry, list[Any]]:
        x = ends.token_embedder(tokens, ends.dtype)
        if images is None:
            return Carry.first(ends.config.vocab, x), ends.layer_inputs(tokens, x)
        depth = len(ends.config.layers)
        x, features = merged(images.config, x, images.rows, images.is_given, depth)
        layer_inputs = features or ends.layer_inputs(tokens, x, images.is_given)
        return Carry.first(ends.config.vocab, x), layer_inputs

    return stage.placement.pack(stage.structure.call(both, arrays))


def embed_backward(
    stage: Stage,
    gradients: list[Array],
    arrays: Arrays,
    inputs: tuple[Array, ImageRows | None],
    cotangents: Any,
) -> tuple[list[Array], None]:
    def run(trained: list[Array]) -> tuple[Array, list[Array]]:
        carry, layer_inputs = embed(stage, Arrays(trained, arrays.frozen), *inputs)
        return carry.hidden, [each for each in layer_inputs if each is not None]

    _, pull_back = jax.vjp(run, arrays.trained)
    return stage.add(gradients, *pull_back(cotangents)), None


def layer(stage: Stage, arrays: Arrays, flow: Flow, context: DenseContext) -> Flow:
    return stage.placement.pack(
        stage.structure.call(Block.__call__, arrays, stage.layer, *flow, context)
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Residuals:
    """A layer's backward function, less the layer's own arguments, which a program would copy.

    `places` has an index for each leaf of the function, into the arguments and then `arrays`.
    """

    arrays: list[Array]
    function: Any = dataclasses.field(metadata={"static": True})
    places: tuple[int, ...] = dataclasses.field(metadata={"static": True})


def layer_with_residuals(
    stage: Stage, arrays: Arrays, flow: Flow, context: DenseContext
) -> tuple[Flow, Residuals]:
    result, pull_back = _layer_vjp(stage, arrays, flow, context)
    arguments = jax.tree.leaves((arrays, flow, context))
    leaves, function = jax.tree.flatten(pull_back)
    known = {id(argument) for argument in arguments}
    kept = [leaf for leaf in leaves if id(leaf) not in known]
    index = {id(leaf): place for place, leaf in enumerate(arguments + kept)}
    return result, Residuals(kept, function, tuple(index[id(leaf)] for leaf in leaves))


def layer_backward(
    stage: Stage,
    gradients: list[Array],
    arguments: tuple[Arrays, Flow, DenseContext],
    kept: Residuals | None,
    cotangents: Flow,
) -> tuple[list[Array], Flow]:
    """With no residuals, this computes the layer again."""
    if kept is None:
        _, pull_back = _layer_vjp(stage, *arguments)
    else:
        leaves = jax.tree.leaves(arguments) + kept.arrays
        pull_back = jax.tree.unflatten(kept.function, [leaves[place] for place in kept.places])
    more, earlier = pull_back(cotangents)
    return stage.add(gradients, more), stage.placement.pack(earlier)


def _layer_vjp(
    stage: Stage, arrays: Arrays, flow: Flow, context: DenseContext
) -> tuple[Flow, Callable[[Flow], Any]]:
    @functools.partial(jax.checkpoint, policy=residuals.POLICY, prevent_cse=False)
    def run(trained: list[Array], flow: Flow) -> Flow:
        return layer(stage, Arrays(trained, arrays.frozen), flow, context)

    result: tuple[Flow, Callable[[Flow], Any]] = jax.vjp(run, arrays.trained, flow)
    return result


def pick(placement: Placement, hidden: Array, sources: Array) -> Float[Array, "chunk embed"]:
    rows = hidden.reshape(-1, hidden.shape[-1])[sources]
    return jax.lax.with_sharding_constraint(rows, placement.of_tokens)


def pick_backward(placement: Placement, total: Array, sources: Array, cotangent: Array) -> Array:
    rows = total.reshape(-1, total.shape[-1]).at[sources].add(cotangent)
    return placement.pack(rows.reshape(total.shape))
