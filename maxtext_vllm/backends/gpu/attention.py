"""Ragged paged attention for NVIDIA GPUs: prefill, decode and any mixture of them.

The cache is one array, `[pages, slots, keys and values, kv_heads, dim]`. Sequences with few new
tokens go in short tiles, which are bound by memory. The rest go in tall ones, which are bound by
arithmetic. Both are launched at a fixed size, so nothing waits for the host.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from maxtext_vllm.backends.gpu import attention_plan
from maxtext_vllm.backends.gpu.attention_plan import Shape, Tiling, key_segments
from maxtext_vllm.backends.gpu.device import LEAST_SIDE, Gpu, tile_size
from maxtext_vllm.backends.paged import (
    KVPages,
    is_local,
    quantize_tokens,
    stack_parts,
    token_shape,
    tokens_by_head,
    value_dim,
    write_tokens,
)
from maxtext_vllm.model.architecture import AttentionConfig
from maxtext_vllm.model.batch import ForwardBatch
from maxtext_vllm.quant.eight_bit import STORED, EightBit
from maxtext_vllm.utils.integers import cdiv

_SHORT_STEP = 64  # Up to so many tokens, a second launch costs more than tall tiles save.
_MOST_SHORT_ITEMS = 256  # Past that a program takes several, so that idle ones cost little.


@dataclasses.dataclass(frozen=True)
class GpuAttention:
    page_size: int
    gpu: Gpu
    quantized: EightBit | None = None
    in_triton: bool = False
    writes_first = True

    @property
    def name(self) -> str:
        return "the Triton kernel" if self.in_triton else "the Pallas kernel"

    def page(self, config: AttentionConfig, dtype: jnp.dtype) -> KVPages:
        shape = (self.page_size, *token_shape(config))
        if not self.quantized:
            return KVPages(jax.ShapeDtypeStruct(shape, dtype))
        scales = jax.ShapeDtypeStruct(shape[:-1], jnp.float32)
        return KVPages(jax.ShapeDtypeStruct(shape, STORED[self.quantized]), scales=scales)

    def by_head(self, config: AttentionConfig, page: KVPages) -> list[np.ndarray]:
        return tokens_by_head(config, self.page_size, page.keys, page.scales)

    def __call__(
        self,
        config: AttentionConfig,
        q: Array,
        k: Array | None,
        v: Array | None,
        sinks: Array | None,
        cache: KVPages,
        batch: ForwardBatch,
    ) -> tuple[Array, KVPages]:
        if k is not None:
            cache = self.write(k, v, cache, batch)
        output = self._attend(config, q, sinks, cache, batch, past_only=False)
        return output.reshape(len(q), config.heads, -1), cache

    def write(self, k: Array, v: Array | None, cache: KVPages, batch: ForwardBatch) -> KVPages:
        return write_tokens(cache, self._encode(stack_parts(k, v)), batch, self.page_size)

    def attend_to_past(
        self, config: AttentionConfig, q: Array, cache: KVPages, batch: ForwardBatch
    ) -> tuple[Array, Array]:
        """Attends to the keys of earlier steps alone. Also returns each softmax's log total.

        The rows of a sequence with no past may hold anything.
        """
        output, log_sums = self._attend(config, q, None, cache, batch, past_only=True)
        return output.reshape(*q.shape[:2], -1), log_sums.reshape(q.shape[:2]) * math.log(2)

    def _attend(
        self,
        config: AttentionConfig,
        q: Array,
        sinks: Array | None,
        cache: KVPages,
        batch: ForwardBatch,
        past_only: bool,
    ) -> Any:
        num_tokens = len(q)
        num_sequences = len(batch.seq_lens)
        tilings = self.tilings(config, q.dtype)
        short, tall = (Shape(config, self.page_size, each, past_only=past_only) for each in tilings)
        group = short.group
        query_lens = jnp.diff(batch.query_start_loc)
        launch = functools.partial(self._launch, q, sinks, cache, batch)
        if num_tokens <= _SHORT_STEP:
            max_tiles = num_tokens * group // short.tiling.rows + num_sequences
            return launch(short, query_lens > 0, max_tiles, max_tiles)
        few = max(short.tiling.rows // group, 1)
        max_tiles = num_sequences * cdiv(group, short.tiling.rows)
        output = launch(short, query_lens <= few, max_tiles, _MOST_SHORT_ITEMS)
        whole_tiles = cdiv(num_tokens * group, tall.tiling.rows)
        max_tiles = whole_tiles + min(num_sequences, num_tokens // (few + 1))
        return launch(tall, query_lens > few, max_tiles, whole_tiles, output)

    def _encode(self, tokens: Array) -> KVPages:
        return quantize_tokens(tokens, self.quantized) if self.quantized else KVPages(tokens)

    def tilings(self, config: AttentionConfig, dtype: jnp.dtype) -> tuple[Tiling, Tiling]:
        """Returns the short and the tall tiling. A row's running sums must fit the registers."""
        _, kv_heads, _ = token_shape(config)
        narrow = value_dim(config) <= 128
        tall_rows = 128 if narrow else 64
        if dtype.itemsize > 2:  # float32 does not use the matrix units.
            tall_rows //= 4
        short_rows = min(tile_size(config.heads // kv_heads), tall_rows)
        keys = 64 if narrow and dtype.itemsize == 2 else 32
        short = self._fitted(config, dtype, short_rows, keys)
        tall = self._fitted(config, dtype, tall_rows, keys)
        plain = not (is_local(config) or config.soft_cap or config.latent or self.quantized)
        if self.gpu.compute_capability == (9, 0) and tall.rows == 128 and plain:
            # This just fits Hopper's registers and shared memory, and saves a fifth of the
            # instructions between products.
            tall = tall._replace(keys=128, warps=8)
        return short, tall

    def _fitted(
        self,
        config: AttentionConfig,
        dtype: jnp.dtype,
        most_rows: int,
        most_keys: int,
    ) -> Tiling:
        """Returns the best tiling that shared memory holds."""
        parts, kv_heads, _ = token_shape(config)
        dim = sum(tile_size(size) for _, size in key_segments(config))
        choices = (
            (most_rows, most_keys, 3),
            (most_rows, 32, 3),
            (most_rows, 32, 2),
            (most_rows, LEAST_SIDE, 2),
            (LEAST_SIDE, LEAST_SIDE, 2),
            (LEAST_SIDE, LEAST_SIDE, 1),
        )
        for rows, keys, buffers in choices:
            numbers = (rows + buffers * parts * keys) * dim + rows * keys
            if numbers * dtype.itemsize <= self.gpu.shared_memory:
                break
        return Tiling(
            rows=rows,
            keys=keys,
            warps=8 if rows * value_dim(config) >= 128 * 128 else 4,
            stages=2 * buffers - 1,  # A block is fetched in two: its page numbers, then its keys.
            items=cdiv(2 * self.gpu.multiprocessors, kv_heads),
            least_blocks=cdiv(rows, 32),
        )

    def _launch(
        self,
        q: Array,
        sinks: Array | None,
        cache: KVPages,
        batch: ForwardBatch,
        shape: Shape,
        selected: Array,
        max_tiles: int,
        usual_tiles: int,
        output: Any = None,
    ) -> Any:
        """Writes the `selected` sequences' rows of `output`, `[tokens * heads, value_dim]`.

        With `past_only`, which only Triton's kernel has, it is a pair of that and the log sums.
        """
        if self.in_triton or shape.past_only:
            from maxtext_vllm.backends.gpu.kernels.attention import attend, merge
        else:
            from maxtext_vllm.backends.gpu.pallas.attention import attend, merge
        config, tiling = shape.config, shape.tiling
        width = value_dim(config)
        items, merges = attention_plan.plan(batch, selected, shape, max_tiles)
        places = attention_plan.max_slots(tiling) * shape.kv_heads * tiling.rows
        rows = jax.ShapeDtypeStruct((len(q) * config.heads, width), q.dtype)
        results = (
            (rows, jax.ShapeDtypeStruct(rows.shape[:1], jnp.float32)) if shape.past_only else rows,
            jax.ShapeDtypeStruct((places, width), jnp.float32),
            jax.ShapeDtypeStruct((places,), jnp.float32),
        )
        flat_cache = KVPages(
            keys=cache.keys.reshape(-1, cache.keys.shape[-1]),
            scales=None if cache.scales is None else cache.scales.ravel(),
        )
        sinks = None if sinks is None else sinks.astype(jnp.float32)
        queries = q.reshape(-1, q.shape[-1])
        inputs = items, queries, sinks, batch.block_tables, batch.last_visible, flat_cache
        programs = (min(usual_tiles, max_tiles) + tiling.items) * shape.kv_heads
        output, partials, log_sums = attend(self.gpu, shape, programs, inputs, output, results)
        programs = len(merges.first_slot) * shape.kv_heads * (tiling.rows // shape.merged_rows)
        return merge(self.gpu, shape, programs, (merges, partials, log_sums), output)
