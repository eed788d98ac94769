"""The two kernels of paged attention: one attends, and one merges what was split.

Queries, results and the cache are all seen as matrices, with a row for each head of each token.
Softmax is in base 2. attention_plan.py explains tiles, blocks, items and slots.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array

from maxtext_vllm.backends.gpu.attention_plan import (
    Items,
    Merges,
    Shape,
    Tiles,
    key_segments,
    visible_range,
)
from maxtext_vllm.backends.gpu.device import Gpu, tile_size
from maxtext_vllm.backends.gpu.pallas.tools import (
    below,
    div_mod,
    dot,
    exp2,
    fma,
    launch,
    load,
    store,
    widen,
)
from maxtext_vllm.backends.paged import KVPages, first_visible, is_local, token_shape, value_dim
from maxtext_vllm.backends.xla.dense_attention import MASKED
from maxtext_vllm.utils.integers import cdiv

type Softmax = tuple[Array, Array, Array]
"""Each row's highest score so far, the sum of its weights, and that of its weighted values."""

_LOG2_E = math.log2(math.e)
_MERGED_AT_ONCE = 8192  # Numbers, which one program holds in registers.


def attend(
    gpu: Gpu,
    shape: Shape,
    programs: int,
    inputs: tuple[Items, Array, Array | None, Array, Array | None, KVPages],
    output: Array | None,
    results: tuple[Any, Any, Any],
) -> tuple[Array, Array, Array]:
    """Returns the output, the partial results and their log sums."""
    call = launch(
        gpu,
        _Kernels(**vars(shape), gpu=gpu).paged_attention_kernel,
        results,
        programs,
        warps=shape.tiling.warps,
        stages=shape.tiling.stages,
        aliases=None if output is None else {len(jax.tree.leaves(inputs)): 0},
    )
    arrays: tuple[Array, Array, Array] = call(*inputs, output)
    return arrays


def merge(
    gpu: Gpu, shape: Shape, programs: int, inputs: tuple[Merges, Array, Array], output: Array
) -> Array:
    kernel = _Kernels(**vars(shape), gpu=gpu).merge_kernel
    result = jax.ShapeDtypeStruct(output.shape, output.dtype)
    call = launch(gpu, kernel, result, programs, aliases={len(jax.tree.leaves(inputs)): 0})
    return call(*inputs, output)


@dataclasses.dataclass(frozen=True)
class _Kernels(Shape):
    gpu: Gpu

    def paged_attention_kernel(self, items: Items, *refs: Any) -> None:
        """Attends for every nth item, last first: in a long prompt the last cost the most."""
        first, head = div_mod(pl.program_id(0), self.kv_heads)
        stride = pl.num_programs(0) // self.kv_heads
        count = items.total[0]

        def run(step: Array, _: None) -> None:
            index = count - 1 - (first + step * stride)
            self._attend_item(jax.tree.map(lambda ref: ref[index], items[1:]), head, *refs)

        steps, _ = div_mod(count - first + stride - 1, stride)
        jax.lax.fori_loop(0, steps, run, None)

    def _attend_item(
        self,
        item: tuple[Any, ...],
        head: Array,
        q_ref: Any,
        sinks_ref: Any,
        tables_ref: Any,
        last_visible_ref: Any,
        cache: KVPages,
        *result_refs: Any,
    ) -> None:
        config = self.config
        tiling = self.tiling
        tile, first_block, end_block, split, slot = item
        output_ref, partials_ref, log_sums_ref = result_refs[-3:]
        rows = jnp.arange(tiling.rows)
        real, tokens, heads = self._locate(tile, head, rows)
        q_rows = (tile.first_token + tokens) * config.heads + heads
        queries = [_load_segment(q_ref, q_rows, *part, real) for part in key_segments(config)]
        first_key, last_key = visible_range(tile, self.group, config, tiling.rows)
        last_query = last_key

        def last_visible(positions: Array) -> Array:
            if last_visible_ref is None:
                return positions
            return last_visible_ref[
                tile.first_token + jnp.minimum(positions, last_query) - tile.context
            ]

        last_key = last_visible(last_query)
        last_of_rows = last_visible(tile.context + tokens)

        def absorb(block: Array, state: Softmax, masked: bool) -> Softmax:
            positions = block * tiling.keys + jnp.arange(tiling.keys)
            visible = None
            if masked:
                own = (tile.context + tokens)[:, None]
                visible = positions <= last_of_rows[:, None]
                if is_local(config):
                    visible &= positions >= first_visible(config, own)
                # Other slots may hold NaN, so a key that no row sees is read from one that some do.
                positions = jnp.minimum(jnp.maximum(positions, first_key), last_key)
            slots = self._slots(tables_ref, tile.sequence, block, positions)
            return self._absorb(state, queries, cache, slots, head, visible)

        # A sink is a first key with no value. With none, that key's weight decays to nothing.
        peak = jnp.full(tiling.rows, MASKED, jnp.float32)
        if sinks_ref is not None:
            peak = jnp.where(split == 0, sinks_ref[heads] * _LOG2_E, peak)
        weighted = jnp.zeros((tiling.rows, tile_size(value_dim(config))), jnp.float32)
        state = peak, jnp.ones(tiling.rows, jnp.float32), weighted
        if tiling.rows >= 64 and not is_local(config):  # Most blocks are visible to every row.
            first_query = tile.context + div_mod(tile.first_row, self.group)[0]
            end_plain = jnp.minimum(
                div_mod(last_visible(first_query) + 1, tiling.keys)[0], end_block
            )
            plain = functools.partial(absorb, masked=False)
            state = jax.lax.fori_loop(first_block, end_plain, plain, state)
            first_block = jnp.maximum(first_block, end_plain)
        masked = functools.partial(absorb, masked=True)
        peak, total, weighted = jax.lax.fori_loop(first_block, end_block, masked, state)
        output = weighted * (1 / total)[:, None]

        @pl.when(slot < 0)
        def store_whole() -> None:
            _store_values(output_ref, q_rows, output, real)

        @pl.when(slot >= 0)
        def store_partial() -> None:
            places = self._places(slot, head, rows)
            _store_values(partials_ref, places, output, real)
            log_sums_ref[places] = peak + jnp.log(total) * _LOG2_E

    def _slots(self, tables_ref: Any, sequence: Array, block: Array, positions: Array) -> Array:
        columns, offsets = div_mod(positions, self.page_size)
        if self.page_size % self.tiling.keys == 0:
            columns, _ = div_mod(block, self.page_size // self.tiling.keys)
        return tables_ref[sequence, columns] * self.page_size + offsets

    def _absorb(
        self,
        state: Softmax,
        queries: list[Array],
        cache: KVPages,
        slots: Array,
        head: Array,
        visible: Array | None,
    ) -> Softmax:
        config = self.config
        dtype = queries[0].dtype
        parts, kv_heads, _ = token_shape(config)
        key_rows = slots * (parts * kv_heads) + head
        value_rows = key_rows + (parts - 1) * kv_heads
        segments = key_segments(config)
        keys = [widen(_load_segment(cache.keys, key_rows, *part), dtype) for part in segments]
        products = [dot(q, k, (1, 1)) for q, k in zip(queries, keys, strict=True)]
        scores = functools.reduce(jnp.add, products)
        if cache.scales is not None:
            scores *= cache.scales[key_rows]
        scale = config.query_scale * _LOG2_E
        if config.soft_cap:
            scores = jnp.tanh(scores * (config.query_scale / config.soft_cap))
            scale = config.soft_cap * _LOG2_E
        if visible is not None:
            scores = jnp.where(visible, scores, -jnp.inf)

        peak, total, weighted = state
        new_peak = jnp.maximum(peak, scores.max(axis=1) * scale)
        weights = exp2(self.gpu, fma(self.gpu, scores, scale, -new_peak[:, None]))
        decay = exp2(self.gpu, peak - new_peak)
        total = total * decay + weights.sum(axis=1)
        if cache.scales is not None:
            # A latent value shares its key's scale, and so its NaN.
            weights = jnp.where(weights == 0, 0, weights * cache.scales[value_rows])
        values = keys[0]
        if not config.latent:
            values = widen(_load_segment(cache.keys, value_rows, *segments[0]), dtype)
        return new_peak, total, weighted * decay[:, None] + dot(weights.astype(dtype), values)

    def merge_kernel(
        self, merges: Merges, partials_ref: Any, log_sums_ref: Any, aliased: Any, output_ref: Any
    ) -> None:
        count = self.merged_rows
        width = value_dim(self.config)
        at_once = max(_MERGED_AT_ONCE // (count * tile_size(width)), 1)
        rest, part = div_mod(pl.program_id(0), self.tiling.rows // count)
        index, head = div_mod(rest, self.kv_heads)
        tile, first_slot, num_slots = jax.tree.map(lambda ref: ref[index], merges[1:])

        @pl.when((index < merges.total[0]) & (tile.first_row + part * count < tile.num_rows))
        def merge() -> None:
            rows = part * count + jnp.arange(count)
            real, tokens, heads = self._locate(tile, head, rows)

            def absorb(step: Array, state: Softmax) -> Softmax:
                peak, total, weighted = state
                splits = (step * at_once + jnp.arange(at_once))[:, None]
                places = self._places(first_slot + splits, head, rows)
                written = (splits < num_slots) & real
                log_sums = triton.load(log_sums_ref.at[places], mask=written, other=-jnp.inf)
                partials = _load_segment(partials_ref, places, 0, width, written)
                new_peak = jnp.maximum(peak, log_sums.max(axis=0))
                weights = jnp.exp2(log_sums - new_peak)
                decay = jnp.exp2(peak - new_peak)
                update = (weights[..., None] * partials).sum(axis=0)
                total = total * decay + weights.sum(axis=0)
                return new_peak, total, weighted * decay[:, None] + update

            peak = jnp.full(count, MASKED, jnp.float32)
            weighted = jnp.zeros((count, tile_size(width)), jnp.float32)
            state = peak, jnp.zeros(count, jnp.float32), weighted
            _, total, weighted = jax.lax.fori_loop(0, cdiv(num_slots, at_once), absorb, state)
            output_rows = (tile.first_token + tokens) * self.config.heads + heads
            _store_values(output_ref, output_rows, weighted / total[:, None], real)

    def _locate(self, tile: Tiles, head: Array, rows: Array) -> tuple[Array, Array, Array]:
        """Returns which of these rows of a tile exist, their tokens in the chunk, and heads."""
        rows += tile.first_row
        tokens, members = div_mod(rows, self.group)
        return rows < tile.num_rows, tokens, head * self.group + members

    def _places(self, slots: Array, head: Array, rows: Array) -> Array:
        return (slots * self.kv_heads + head) * self.tiling.rows + rows


def _load_segment(ref: Any, rows: Array, start: int, size: int, real: Array | None = None) -> Array:
    columns = jnp.arange(tile_size(size))
    row_mask = None if real is None else real[..., None]
    return load(ref, rows, start + columns, below(columns, size, len(columns)), row_mask)


def _store_values(ref: Any, rows: Array, values: Array, real: Array) -> None:
    columns = jnp.arange(values.shape[1])
    store(ref, rows, columns, values, below(columns, ref.shape[1], len(columns)), real[:, None])
