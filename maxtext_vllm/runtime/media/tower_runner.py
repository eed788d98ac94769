"""Runs a tower: frames of patches in, rows of the encoder cache out.

Frames are packed as a step's sequences are, and the layers are the paged ones, over pages that last
for one layer. So every back end's attention, products and sharding serve a tower as they are. The
host calls a program for each layer, so a size of pass compiles in the time of one.
"""

import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from maxtext_vllm.config import Config
from maxtext_vllm.mesh_axes import DATA
from maxtext_vllm.model.batch import ForwardBatch
from maxtext_vllm.model.blocks.block import Carry
from maxtext_vllm.model.vision.architecture import TowerConfig
from maxtext_vllm.model.vision.entries import Patches
from maxtext_vllm.model.vision.frames import Frame
from maxtext_vllm.model.vision.tower import Tower, TowerSource
from maxtext_vllm.runtime import batching
from maxtext_vllm.runtime.batching import Buckets, SequenceChunk, padded
from maxtext_vllm.runtime.media.embeddings import EncoderCache
from maxtext_vllm.runtime.media.tower_weights import TowerPreparer
from maxtext_vllm.runtime.paged_layer import paged_layer, with_weights
from maxtext_vllm.runtime.sharding_plan import ShardingPlan
from maxtext_vllm.runtime.weights.serving_weights import ServingWeights, Weights
from maxtext_vllm.utils.integers import cdiv

_SIZES = [steps << shift for shift in range(7, 24) for steps in (2, 3)]  # In patches, from 256.
_MOST_FRAMES = 32
_PACKED_ON_CPU, _PACKED = 1024, 8192  # Frames share a pass up to so many patches.


class TowerInputs(NamedTuple):
    """`squares` has the patches of each token, and `rows` its place in the encoder cache."""

    patches: Patches
    batch: ForwardBatch
    squares: Any
    rows: Any
    num_tokens: Any


class TowerRunner:
    """Owns a tower's serving weights. A frame gives at most `longest_frame` tokens."""

    def __init__(
        self, config: TowerConfig, mesh: Mesh, settings: Config, longest_frame: int
    ) -> None:
        self.config = config
        self.preparer = preparer = TowerPreparer(config, mesh, settings)
        self.plan = plan = preparer.plan
        self.backend = backend = preparer.backend
        self.dtype = preparer.dtype
        self.weights = ServingWeights(preparer)
        longest = config.tile_patches or longest_frame * config.merge**2
        sizes = [size + -size % plan.size(DATA) for size in _SIZES]
        sizes = [size for size in sizes if size >= (config.tile_patches or 0)]
        self._packed = _PACKED_ON_CPU if plan.on_cpu else _PACKED
        self.buckets = Buckets.covering(sizes, max(longest, self._packed))
        page_size = backend.page_size(self.buckets.largest, _MOST_FRAMES)
        self._local = plan.local(config.layer)
        self._kernel: Any = self._local.attention.paged_kernel(backend, self.dtype, page_size, None)
        pages = plan.spec(("devices",))
        layer: Any = paged_layer(config.layer, backend, self._kernel, plan, pages)
        self._enter = _entry_program(config, plan)
        self._layer = _layer_program(layer, plan)
        self._project = _projector_program(config, plan)

    def load(self, source: TowerSource) -> None:
        """Checks the kernels on the device, and replaces the weights one at a time."""
        device = self.plan.mesh.local_devices[0]
        method = self.preparer.method
        self.backend.check_serving(self._local, self._kernel, method, self.dtype, device)
        self.weights.sync(source.tensors())
        self.backend.weights_loaded(jax.tree.leaves(self.weights.by_name()))

    def encode(
        self, cache: EncoderCache, items: Mapping[Hashable, Sequence[Frame]]
    ) -> dict[Hashable, np.ndarray]:
        """Starts to encode those of `items` that the cache lacks, and returns their rows."""
        reserved = {}
        work: list[tuple[Frame, np.ndarray]] = []
        for key, frames in items.items():
            if key not in cache:
                ends = np.cumsum([np.prod(frame.grid(self.config.merge)) for frame in frames])
                reserved[key] = cache.reserve(key, int(ends[-1]), keep=items.keys())
                work += zip(frames, np.split(reserved[key], ends[:-1]), strict=True)
        for members in self._passes(work):
            size = self.buckets.fit(sum(len(frame.places) for frame, _ in members))
            self.run(cache, self.inputs(cache, size, members))
        return reserved

    def _passes[T](self, work: Sequence[tuple[Frame, T]]) -> Iterator[list[tuple[Frame, T]]]:
        members: list[tuple[Frame, T]] = []
        load = 0
        for frame, rows in work:
            if members and (
                load + len(frame.places) > self._packed or len(members) == _MOST_FRAMES
            ):
                yield members
                members, load = [], 0
            members.append((frame, rows))
            load += len(frame.places)
        if members:
            yield members

    def inputs(
        self, cache: EncoderCache, size: int, members: Sequence[tuple[Frame, np.ndarray]] = ()
    ) -> TowerInputs:
        """Returns a pass of `size` patches, for these frames and their rows in the cache."""
        config, page_size = self.config, self._kernel.page_size
        pixels = np.zeros((size, int(np.prod(config.patch_shape))), self.dtype)
        places, sizes = np.zeros((2, size, 2), np.int32)
        last_visible = np.zeros(size, np.int32)
        tables = np.zeros((_MOST_FRAMES, cdiv(size, page_size)), np.int32)
        squares = np.zeros((size // config.merge**2, config.merge**2), np.int32)
        chunks = []
        patch = page = token = 0
        for index, (frame, rows) in enumerate(members):
            count, pages = len(frame.places), cdiv(len(frame.places), page_size)
            own = slice(patch, patch + count)
            pixels[own].reshape(-1)[: frame.pixels.size].reshape(frame.pixels.shape)[...] = (
                frame.pixels
            )
            places[own], sizes[own], last_visible[own] = frame.places, frame.shape, count - 1
            tables[index, :pages] = page + np.arange(pages)
            squares[token : token + len(rows)] = patch + frame.squares(config.merge)
            chunks.append(SequenceChunk([0] * count, 0, []))
            patch, page, token = patch + count, page + pages, token + len(rows)
        extra: Any = {"block_tables": tables, "last_visible": last_visible}
        batch = batching.pack(chunks, size, _MOST_FRAMES)._replace(**extra)
        all_rows = [row for _, rows in members for row in rows]
        unused = cache.shape.shape[0]
        arrays: Any = pixels, places, sizes
        return TowerInputs(
            Patches(*arrays),
            batch,
            squares,
            padded(all_rows, len(squares), unused),
            np.int32(token),
        )

    def run(self, cache: EncoderCache, inputs: TowerInputs, layers: int | None = None) -> None:
        """Runs one pass. To warm up, it may be given fewer `layers`."""
        outer = self.weights.outer
        x, batch = self._enter(outer, inputs.patches, inputs.batch)
        taps = dict.fromkeys(self.config.deepstack_layers, x)
        for index, weights in enumerate(self.weights.layers[:layers]):
            x = self._layer(weights, x, batch)
            if index in taps:
                taps[index] = x
        cache.ensure_allocated()
        cache.table = self._project(outer, cache.table, [x, *taps.values()], *inputs[2:])

    def warm_up(self, cache: EncoderCache) -> None:
        for size in self.buckets.sizes:
            self.run(cache, self.inputs(cache, size), layers=1)
            jax.block_until_ready(cache.table)

    def trace(self, cache: EncoderCache, size: int) -> list[jax.stages.Traced]:
        """Traces the three programs of a pass of `size` patches."""
        inputs = self.inputs(cache, size)
        outer = self.weights.outer
        entry = self._enter.trace(outer, inputs.patches, inputs.batch)
        x, batch = entry.out_info
        x = x.update(sharding=self.plan.sharding("tokens"))
        batch = jax.tree.map(lambda array: array.update(sharding=self.plan.sharding()), batch)
        outputs = [x] * (1 + len(self.config.deepstack_layers))
        return [
            entry,
            self._layer.trace(self.weights.layers[0], x, batch),
            self._project.trace(outer, cache.shape, outputs, *inputs[2:]),
        ]


@functools.cache
def _entry_program(config: TowerConfig, plan: ShardingPlan) -> Any:
    def enter(weights: Weights, patches: Patches, batch: ForwardBatch) -> tuple[Array, Any]:
        entry = with_weights(Tower.without_layers(config), weights).entry
        if (places := entry.rope_places(patches)) is not None:
            by_pair = jnp.repeat(places, config.attention.head_dim // 4, axis=1)
            batch = batch._replace(rope_positions=by_pair)
        return entry(patches, batch.query_start_loc[-1]), batch

    return jax.jit(enter, out_shardings=(plan.sharding("tokens"), plan.sharding()))


@functools.cache
def _layer_program(layer: Any, plan: ShardingPlan) -> Any:
    def tower_layer(weights: Weights, x: Array, batch: ForwardBatch) -> Array:
        carry: Carry = layer(weights, Carry(x), None, batch)[0]
        return carry.total()

    return jax.jit(tower_layer, out_shardings=plan.sharding("tokens"))


@functools.cache
def _projector_program(config: TowerConfig, plan: ShardingPlan) -> Any:
    def project(
        weights: Weights,
        table: Array,
        outputs: list[Array],
        squares: Array,
        rows: Array,
        count: Array,
    ) -> Array:
        tower = with_weights(Tower.without_layers(config), weights)
        return table.at[rows].set(tower.project(outputs, squares, count), mode="drop")

    return jax.jit(project, donate_argnames="table", out_shardings=plan.sharding())
