"""The paged step: runs of tokens in, logits out, the KV pool updated in place."""

import bisect
import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding
from jaxtyping import Array, Float

from maxtext_vllm.architecture import LayerConfig
from maxtext_vllm.kernels.cpu.attention import CpuAttention
from maxtext_vllm.kernels.paged import PagedAttention, Pages
from maxtext_vllm.kernels.xla_attention import XlaAttention
from maxtext_vllm.layers.block import Block
from maxtext_vllm.layers.parameters import weights as weights_of
from maxtext_vllm.runtime import batching, programs
from maxtext_vllm.runtime.batching import Buckets, Run
from maxtext_vllm.runtime.layout import Layout, Served
from maxtext_vllm.sharding import sharding_for
from maxtext_vllm.transformer import Transformer

logger = logging.getLogger(__name__)

type Watcher = Callable[[Array], None] | None


@dataclasses.dataclass(frozen=True)
class Limits:
    """What a front end may ask of one step. More tokens or sequences are run in several passes."""

    page_size: int
    max_length: int
    max_sequences: int
    max_tokens: int


@dataclasses.dataclass(frozen=True)
class Hidden:
    """A step's last hidden states: for each pass, its array and how many tokens are real."""

    passes: list[tuple[Array, int]]


class Runtime:
    """Owns a model's served weights and KV pool. The front end decides who holds which page."""

    def __init__(self, layout: Layout, limits: Limits) -> None:
        self.layout, self.limits, self.config = layout, limits, layout.config
        self.token_buckets, self.row_buckets = _buckets(layout, limits)
        self.kernels = [_attention_kernel(layout, layer, limits) for layer in self.config.layers]
        self._layers = list(map(programs.layer_program, self.config.layers, self.kernels))
        ends = programs.without_layers(self.config)
        self._embed, self._logits = programs.end_programs(ends, layout.dtype)
        self._end_paths = list(weights_of(Transformer(ends)))
        self._layer_paths = {
            layer: list(weights_of(Block(layer))) for layer in set(self.config.layers)
        }
        self._table_width = -(-limits.max_length // limits.page_size)
        self.weights: Mapping[str, Served] = {}
        self.pool: list[Pages] = []
        logger.info(
            "Computing in %s on %d %s device(s): products by %s, attention by %s.",
            layout.dtype,
            layout.mesh.size,
            layout.mesh.devices.flat[0].device_kind,
            "the CPU kernel" if layout.native else "XLA",
            " and ".join(sorted({kernel.name for kernel in self.kernels})),
        )

    def set_weights(self, weights: Mapping[str, Served]) -> None:
        """`weights` holds `layout.prepare` of every path."""
        self._end_weights = {path: weights[path] for path in self._end_paths}
        self._layer_weights = [
            {path: weights[f"decoder/{block}/{path}"] for path in self._layer_paths[layer]}
            for block, layer in zip(self.config.blocks, self.config.layers, strict=True)
        ]
        self.weights = weights

    @property
    def weight_bytes(self) -> int:
        """On each device."""
        return sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(self.weights))

    def page_shapes(self) -> list[tuple[jax.ShapeDtypeStruct, ...]]:
        pairs = zip(self.config.layers, self.kernels, strict=True)
        return [kernel.page(layer.attention, self.layout.dtype) for layer, kernel in pairs]

    @property
    def page_bytes(self) -> int:
        """One page in every layer, on each device."""
        shapes = jax.tree.leaves(self.page_shapes())
        return sum(math.prod(page.shape) * page.dtype.itemsize for page in shapes)

    def allocate(self, pages: int) -> None:
        self.pool = []  # Frees the old pool first.
        where = sharding_for(self.layout.mesh, (), ())
        self.pool = jax.tree.map(
            lambda page: _allocator((pages, *page.shape), page.dtype, where)(), self.page_shapes()
        )

    def forward(self, runs: Sequence[Run], watch: Watcher = None) -> Hidden:
        """Starts the step on the device, and does not wait. `watch` sees each layer's output."""
        passes = []
        for piece in batching.split(runs, self.token_buckets.largest, self.limits.max_sequences):
            count = sum(len(run.tokens) for run in piece)
            size = self.token_buckets.fit(count)
            passes.append((self._pass(piece, size, range(len(self._layers)), watch), count))
        return Hidden(passes)

    def _pass(
        self, runs: Sequence[Run], size: int, layers: Sequence[int], watch: Watcher = None
    ) -> Array:
        batch = batching.pack(runs, size, self.limits.max_sequences, self._table_width)
        x, batch = self._embed(self._end_weights, batch)
        for i in layers:
            x, self.pool[i] = self._layers[i](self._layer_weights[i], x, self.pool[i], batch)
            if watch:
                watch(x)
        return x

    def logits(
        self, hidden: Hidden, tokens: Sequence[int]
    ) -> Iterator[tuple[slice, Float[Array, "rows vocab"]]]:
        """Logits for some of the step's tokens, given by ascending index, a block at a time.

        Each block comes with the slice of `tokens` that its leading rows stand for.
        """
        most, done, offset = self.row_buckets.largest, 0, 0
        for x, count in hidden.passes:
            end = bisect.bisect_left(tokens, offset + count)
            for first in range(done, end, most):
                block = slice(first, min(first + most, end))
                yield block, self._block(x, [token - offset for token in tokens[block]])
            done, offset = end, offset + count

    def _block(self, x: Array, rows: Sequence[int]) -> Array:
        padded = np.zeros(self.row_buckets.largest, np.int32)
        padded[: len(rows)] = rows
        picked, size = programs.pick(x, padded), self.row_buckets.fit(len(rows))
        return self._logits(self._end_weights, picked, np.int32(len(rows)), size)

    def warm_up(self) -> list[Float[Array, "rows vocab"]]:
        """Compiles every stage on empty batches. Gives logits of each size, for the sampler."""
        kinds = {
            (program, jax.tree.structure(weights), *(w.dtype for w in jax.tree.leaves(weights))): i
            for i, (program, weights) in enumerate(
                zip(self._layers, self._layer_weights, strict=True)
            )
        }
        for size in self.token_buckets.sizes:
            x = self._pass([], size, list(kinds.values()))
            self._block(x, [0])
        return [self._block(x, [0] * rows) for rows in self.row_buckets.sizes]


def _buckets(layout: Layout, limits: Limits) -> tuple[Buckets, Buckets]:
    """Sizes for tokens in a pass, and for rows of logits."""
    powers = [2**n for n in range(14)]
    if layout.native:  # The kernels skip padding. Longer passes only spill out of the caches.
        tokens, rows = [1, 4, 16, 32, 64, 128, 256, 512], [1, 4, 16, 32]
    elif layout.on_cpu:  # XLA's one-row 16-bit product is several times slower than its two-row.
        least = 0 if layout.dtype == jnp.float32 else 1
        tokens, rows = powers[least:10], [powers[least], 4, 16, 32]
    else:
        tokens, rows = powers[3:], [8, 32, 128]
    return Buckets.covering(tokens, limits.max_tokens), Buckets.covering(rows, limits.max_tokens)


def _attention_kernel(layout: Layout, layer: LayerConfig, limits: Limits) -> PagedAttention:
    native = CpuAttention(limits.page_size)
    if layout.native and native.serves(layer.attention, layout.dtype):
        return native
    if layout.on_cpu:
        return XlaAttention(limits.page_size)
    return XlaAttention(limits.page_size, decode_rows=64, query_tile=512, key_tile=512)


@functools.cache
def _allocator(shape: tuple[int, ...], dtype: jnp.dtype, where: Sharding) -> jax.stages.Wrapped:
    """Uninitialised, so that a host commits memory only as pages are used."""
    return jax.jit(lambda: jax.lax.empty(shape, dtype), out_shardings=where)
