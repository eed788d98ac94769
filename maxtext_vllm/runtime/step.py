"""The paged step: runs of tokens in, logits out, the KV pool updated in place."""

import bisect
import dataclasses
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from maxtext_vllm.architecture import AttentionConfig
from maxtext_vllm.backends.choice import attention_kernel
from maxtext_vllm.backends.paged import PagedAttention, Pages, RaggedBatch
from maxtext_vllm.layers.block import Block
from maxtext_vllm.layers.parameters import weights as weights_of
from maxtext_vllm.runtime import batching, pool, programs
from maxtext_vllm.runtime.batching import Buckets, Run
from maxtext_vllm.runtime.layout import Layout, Served
from maxtext_vllm.sharding import DATA
from maxtext_vllm.transformer import Transformer

logger = logging.getLogger(__name__)

type Watcher = Callable[[Array], None] | None
type Stage = tuple[slice, jax.stages.Wrapped]
type KernelOffer = Callable[[AttentionConfig, jnp.dtype, int], PagedAttention | None]
"""A front end's own attention for a layer, a dtype and a page size, if it can serve them."""

# In a short step, calling a program costs a good part of running one layer. Six layers are a whole
# number of every family's repeating pattern.
_SHORT_STEP, _LAYERS_TOGETHER = 16, 6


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

    def __init__(self, layout: Layout, limits: Limits, offer: KernelOffer | None = None) -> None:
        self.limits, self._offer = limits, offer
        self.token_buckets, self.row_buckets = _buckets(layout, limits)
        self.pages = 0
        self.pool: list[Pages] = []
        self.set_layout(layout)
        logger.info(
            "Computing in %s on %d %s device(s): products by %s, attention by %s.",
            layout.dtype,
            layout.mesh.size,
            layout.mesh.devices.flat[0].device_kind,
            "the CPU kernel" if layout.native else "XLA",
            " and ".join(sorted({kernel.name for kernel in self.kernels})),
        )

    def set_layout(self, layout: Layout) -> None:
        """Drops the weights. A later layout may differ from the first only in its convention."""
        self.layout, self.config, split = layout, layout.config, layout.split
        config = layout.config
        self._attention = [split.local(layer).attention for layer in config.layers]
        self.kernels = list(map(self._kernel, self._attention))
        self._writes_first = all(kernel.writes_first for kernel in self.kernels)
        self.functions: list[Any] = [
            programs.layer_function(layer, kernel, split, split.spec(("devices",)))
            for layer, kernel in zip(config.layers, self.kernels, strict=True)
        ]
        self.set_programs()
        ends = programs.without_layers(config)
        self.embed, self._pick, self.head = programs.end_programs(ends, layout.dtype, split)
        self.end_weights: dict[str, Served] = {}
        self.layer_weights: list[dict[str, Served]] = [{} for _ in config.layers]
        self._homes = {path: (self.end_weights, path) for path in weights_of(Transformer(ends))}
        names = {layer: list(weights_of(Block(layer))) for layer in set(config.layers)}
        for block, layer, home in zip(
            config.blocks, config.layers, self.layer_weights, strict=True
        ):
            self._homes |= {f"decoder/{block}/{name}": (home, name) for name in names[layer]}

    def _kernel(self, config: AttentionConfig) -> PagedAttention:
        layout, shape = self.layout, (config, self.layout.dtype, self.limits.page_size)
        offered = self._offer and not layout.int8_cache and self._offer(*shape)
        return offered or attention_kernel(
            *shape, layout.platform, native=layout.native, int8=layout.int8_cache
        )

    def set_programs(self, formats: tuple[Any, ...] = (), options: tuple[Any, ...] = ()) -> None:
        """`formats` says how each layer's pages lie in memory, if not as by default."""

        def stage(part: slice) -> Stage:
            functions, split = tuple(self.functions[part]), self.layout.split
            return part, programs.layers_program(functions, split, formats[part], options)

        self._formats, count = formats, len(self.functions)
        self._singly = list(map(stage, _parts(count, 1)))
        self._grouped = list(map(stage, _parts(count, _LAYERS_TOGETHER)))

    @property
    def weights(self) -> dict[str, Served]:
        return {path: home[name] for path, (home, name) in self._homes.items() if name in home}

    def set_weights(self, weights: Mapping[str, Served | None]) -> None:
        """Each is `layout.prepare` of its path, or None to free it. Others stay as they are."""
        for path, value in weights.items():
            home, name = self._homes[path]
            if value is None:
                home.pop(name, None)
            else:
                home[name] = value

    @property
    def has_weights(self) -> bool:
        return len(self.end_weights) + sum(map(len, self.layer_weights)) == len(self._homes)

    @property
    def weight_bytes(self) -> int:
        """On each device."""
        return sum(
            math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
            for leaf in jax.tree.leaves(self.weights)
        )

    def page_shapes(self) -> pool.PageShapes:
        pairs = zip(self._attention, self.kernels, strict=True)
        return [kernel.page(attention, self.layout.dtype) for attention, kernel in pairs]

    @property
    def page_bytes(self) -> int:
        """One page in every layer, on each device."""
        shapes = jax.tree.leaves(self.page_shapes())
        return sum(math.prod(page.shape) * page.dtype.itemsize for page in shapes)

    def allocate(self, pages: int) -> None:
        self.free_pool()
        self.pages, self.pool = pages, pool.allocate(self.layout, self.page_shapes(), pages)

    def free_pool(self) -> None:
        """The next step allocates it again."""
        self.pool = []

    def copy_page(self, source: int, target: int) -> None:
        ends = np.array([source, target], np.int32)
        self.pool = pool.page_copier(self.layout.split, self._formats)(self.pool, ends)

    def forward(self, runs: Sequence[Run], watch: Watcher = None) -> Hidden:
        """Starts the step on the device, and does not wait. `watch` sees each layer's output."""
        passes, most = [], (self.token_buckets.largest, self.limits.max_sequences)
        groups = [runs] if self._writes_first else batching.independent(runs, self.limits.page_size)
        for piece in (piece for group in groups for piece in batching.split(group, *most)):
            count = sum(len(run.tokens) for run in piece)
            size = self.token_buckets.fit(count)
            stages = self._singly if watch else self.stages(size)
            passes.append((self._pass(self.pack(piece, size), stages, watch), count))
        return Hidden(passes)

    def pack(self, runs: Sequence[Run], size: int) -> RaggedBatch:
        width = -(-self.limits.max_length // self.limits.page_size)
        return batching.pack(runs, size, self.limits.max_sequences, width)

    def stages(self, size: int) -> list[Stage]:
        return self._grouped if size <= _SHORT_STEP else self._singly

    def distinct_stages(self, size: int) -> list[Stage]:
        """One stage for each program that a pass of this size compiles."""

        def key(stage: Stage) -> object:
            leaves, tree = jax.tree.flatten(self.layer_weights[stage[0]])
            return stage[1], tree, *(leaf.dtype for leaf in leaves)

        return list({key(stage): stage for stage in self.stages(size)}.values())

    def _pass(self, batch: RaggedBatch, stages: Sequence[Stage], watch: Watcher = None) -> Array:
        if not self.has_weights:
            raise RuntimeError("The weights have been freed, or a sync was cut short. Sync again.")
        if not self.pool:
            self.allocate(self.pages)
        x, batch = self.embed(self.end_weights, batch)
        for layers, program in stages:
            x, self.pool[layers] = program(self.layer_weights[layers], x, self.pool[layers], batch)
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
                yield block, self.logits_of(x, [token - offset for token in tokens[block]])
            done, offset = end, offset + count

    def logits_of(self, x: Array, rows: Sequence[int]) -> Float[Array, "rows vocab"]:
        """For up to `row_buckets.largest` rows of one pass."""
        padded = np.zeros(self.row_buckets.largest, np.int32)
        padded[: len(rows)] = rows
        picked, size = self._pick(x, padded), self.row_buckets.fit(len(rows))
        return self.head(self.end_weights, picked, np.int32(len(rows)), size)

    def warm_up(self) -> list[Float[Array, "rows vocab"]]:
        """Compiles every stage on empty batches. Gives logits of each size, for the sampler."""
        for size in self.token_buckets.sizes:
            x = self._pass(self.pack([], size), self.distinct_stages(size))
            self.logits_of(x, [0])
        return [self.logits_of(x, [0] * rows) for rows in self.row_buckets.sizes]


def _parts(count: int, together: int) -> list[slice]:
    whole = count // together * together if count >= 2 * together else 0
    grouped = [slice(i, i + together) for i in range(0, whole, together)]
    return grouped + [slice(i, i + 1) for i in range(whole, count)]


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
    tokens = [size * layout.split.size(DATA) for size in tokens]
    return Buckets.covering(tokens, limits.max_tokens), Buckets.covering(rows, limits.max_tokens)
