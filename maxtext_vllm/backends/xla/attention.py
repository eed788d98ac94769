"""Paged attention in plain JAX, for any device.

Both loops have trip counts that are read from the batch, so the cost follows the tokens and the
context that are present, and memory does not grow with either.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from maxtext_vllm.backends.paged import (
    KVPages,
    first_visible,
    quantize_tokens,
    stack_parts,
    stored_dtype,
    token_shape,
    tokens_by_head,
    value_dim,
    write_tokens,
)
from maxtext_vllm.backends.xla.dense_attention import MASKED, scale_scores
from maxtext_vllm.backends.xla.matmul import einsum
from maxtext_vllm.model.architecture import AttentionConfig
from maxtext_vllm.model.batch import ForwardBatch
from maxtext_vllm.quant.eight_bit import STORED, EightBit, numbers
from maxtext_vllm.utils.integers import cdiv

ACCELERATOR_TILES = 64, 512, 512


def by_tiles(
    compute: Callable[[Int[Array, " rows"], Int[Array, "rows queries"]], Array],
    output: Array,
    batch: ForwardBatch,
    decode_rows: int,
    query_tile: int,
) -> Array:
    """Fills each real token's row of `output` by `compute(sequences, tokens)`.

    A call takes `decode_rows` one-token sequences, or `query_tile` tokens of a longer chunk. Token
    index `len(output)` is padding.
    """
    starts = batch.query_start_loc
    query_lens = jnp.diff(starts)

    def fill(output: Array, sequences: Array, tokens: Array) -> Array:
        return output.at[tokens].set(compute(sequences, tokens), mode="drop")

    # Longest first, so that a call has sequences of like length.
    rows = min(decode_rows, len(query_lens))
    order = jnp.argsort(jnp.where(query_lens == 1, -batch.seq_lens, 0))
    order = jnp.pad(order, (0, -len(order) % rows))
    num_decodes = (query_lens == 1).sum()

    def decode(index: Array, output: Array) -> Array:
        places = index * rows + jnp.arange(rows)
        tokens = jnp.where(places < num_decodes, starts[order[places]], len(output))
        return fill(output, order[places], tokens[:, None])

    output = jax.lax.fori_loop(0, cdiv(num_decodes, rows), decode, output)
    if len(output) == 1:
        return output

    size = min(query_tile, len(output))
    tiles = jnp.where(query_lens > 1, cdiv(query_lens, size), 0)
    ends = jnp.cumsum(tiles)

    def prefill(index: Array, output: Array) -> Array:
        sequence = (ends <= index).sum()
        first = starts[sequence] + (index - (ends - tiles)[sequence]) * size
        tokens = first + jnp.arange(size)
        tokens = jnp.where(tokens < starts[sequence + 1], tokens, len(output))
        return fill(output, sequence[None], tokens[None])

    filled: Array = jax.lax.fori_loop(0, ends[-1], prefill, output)
    return filled


@dataclasses.dataclass(frozen=True)
class XlaAttention:
    page_size: int
    decode_rows: int = 8
    query_tile: int = 128
    key_tile: int = 128
    name = "XLA"
    writes_first = True

    def page(self, config: AttentionConfig, dtype: jnp.dtype) -> KVPages:
        parts, *shape = token_shape(config)
        page = jax.ShapeDtypeStruct((self.page_size, *shape), stored_dtype(dtype))
        return KVPages(*[page] * parts)

    def by_head(self, config: AttentionConfig, page: KVPages) -> list[np.ndarray]:
        """Orders a page's bytes for `PortablePages`: the keys, the values, and their scales."""
        parts, heads, _ = token_shape(config)
        spans = page.keys, page.values
        ordered = [x.reshape(self.page_size, heads, -1).swapaxes(0, 1) for x in spans[:parts]]
        return ordered + tokens_by_head(config, self.page_size, page.scales)

    def encode(self, k: Array, v: Array | None, cache: KVPages) -> KVPages:
        """Returns the tokens' keys and values in the form that the cache's arrays store."""
        return jax.tree.map(
            lambda part: jax.lax.bitcast_convert_type(part, cache.keys.dtype), KVPages(k, v)
        )

    def decode(self, config: AttentionConfig, stored: KVPages, dtype: jnp.dtype) -> KVPages:
        """Returns the keys, and values if there are any, from stored slots `[rows, tile, ...]`."""
        return jax.tree.map(lambda part: jax.lax.bitcast_convert_type(part, dtype), stored)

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
            cache = write_tokens(cache, self.encode(k, v, cache), batch, self.page_size)
        output = jnp.zeros((*q.shape[:2], value_dim(config)), q.dtype)
        attend = functools.partial(self._attend, config, q, sinks, cache, batch)
        return by_tiles(attend, output, batch, self.decode_rows, self.query_tile), cache

    def _attend(
        self,
        config: AttentionConfig,
        q: Array,
        sinks: Array | None,
        cache: KVPages,
        batch: ForwardBatch,
        sequences: Int[Array, " rows"],
        tokens: Int[Array, "rows queries"],
    ) -> Array:
        """Attends with a running softmax over tiles of keys. Token index `len(q)` is padding."""
        rows, queries = tokens.shape
        _, kv_heads, _ = token_shape(config)
        positions = jnp.where(tokens < len(q), batch.positions[tokens], -1)
        grouped = q[tokens].reshape(rows, queries, kv_heads, -1, q.shape[-1])
        pages_per_tile = max(1, self.key_tile // self.page_size)
        tile = pages_per_tile * self.page_size
        oldest = first_visible(config, jnp.maximum(positions, 0))
        first = oldest[:, 0] // tile
        if batch.last_visible is not None:
            positions = jnp.where(tokens < len(q), batch.last_visible[tokens], -1)
        last = positions.max(axis=1)

        def absorb(step: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, total, output = state
            index = (first + step)[:, None]
            columns = index * pages_per_tile + jnp.arange(pages_per_tile)
            pages = batch.block_tables[sequences[:, None], columns]
            stored = jax.tree.map(lambda a: a[pages].reshape(rows, tile, *a.shape[2:]), cache)
            keys, values, *_ = self.decode(config, stored, q.dtype)
            if values is None:  # In 8 bits they share the key's scale, and so its NaN.
                values = jnp.nan_to_num(keys[..., : output.shape[-1]])
            slots = index * tile + jnp.arange(tile)
            seen = (slots >= oldest[:, :1]) & (slots <= last[:, None])
            values = jnp.where(seen[..., None, None], values, 0)
            visible = (slots[:, None] >= oldest[..., None]) & (
                slots[:, None] <= positions[..., None]
            )
            visible = visible[:, None, None]
            scores = scale_scores(config, einsum("rqkgd,rskd->rkgqs", grouped, keys))
            scores = jnp.where(visible, scores, MASKED)
            new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
            weights = jnp.where(visible, jnp.exp(scores - new_peak), 0)
            decay = jnp.exp(peak - new_peak)
            update = einsum("rkgqs,rskd->rkgqd", weights.astype(q.dtype), values)
            return new_peak, total * decay + weights.sum(-1, keepdims=True), output * decay + update

        shape = (rows, kv_heads, grouped.shape[3], queries)
        peak = jnp.full((*shape, 1), MASKED, jnp.float32)
        total = jnp.zeros((*shape, 1), jnp.float32)
        if sinks is not None:  # A sink is a first key with no value.
            sinks = sinks.astype(jnp.float32).reshape(kv_heads, -1, 1, 1)
            peak = jnp.broadcast_to(sinks, peak.shape)
            total += 1
        state = peak, total, jnp.zeros((*shape, value_dim(config)), jnp.float32)
        _, total, output = jax.lax.fori_loop(0, (last // tile - first).max() + 1, absorb, state)
        output = jnp.moveaxis(output / total, 3, 1)
        return output.reshape(rows, queries, -1, value_dim(config)).astype(q.dtype)


@dataclasses.dataclass(frozen=True)
class QuantizedXlaAttention(XlaAttention):
    """`XlaAttention` over an 8-bit cache. A key and a value each have a scale for each KV head."""

    kind: EightBit = "int8"

    def page(self, config: AttentionConfig, dtype: jnp.dtype) -> KVPages:
        parts, kv_heads, _ = token_shape(config)
        scales = jax.ShapeDtypeStruct((self.page_size, parts, kv_heads), jnp.float32)
        return super().page(config, STORED[self.kind])._replace(scales=scales)

    def encode(self, k: Array, v: Array | None, cache: KVPages) -> KVPages:
        both = quantize_tokens(stack_parts(k, v), self.kind)
        return KVPages(*jnp.unstack(both.keys, axis=1))._replace(scales=both.scales)

    def decode(self, config: AttentionConfig, stored: KVPages, dtype: jnp.dtype) -> KVPages:
        pairs = zip(stored, jnp.unstack(stored.scales, axis=2), strict=False)
        return KVPages(*((numbers(x) * scales[..., None]).astype(dtype) for x, scales in pairs))
