"""Paged attention in plain JAX, for any device.

Both loops have trip counts that are read from the batch, so the cost follows the tokens and the
context that are present, and memory does not grow with either.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from maxtext_vllm.architecture import AttentionConfig
from maxtext_vllm.backends.paged import Pages, RaggedBatch, stored_dtype
from maxtext_vllm.backends.xla.dense_attention import MASKED, scale_scores
from maxtext_vllm.backends.xla.matmul import einsum
from maxtext_vllm.quant.int8 import Quantized


@dataclasses.dataclass(frozen=True)
class XlaAttention:
    """A pass takes `decode_rows` one-token sequences, or `query_tile` tokens of a longer run."""

    page_size: int
    decode_rows: int = 8
    query_tile: int = 128
    key_tile: int = 128
    name = "XLA"
    writes_first = True

    def page(self, config: AttentionConfig, dtype: jnp.dtype) -> tuple[jax.ShapeDtypeStruct, ...]:
        if latent := config.latent:
            shapes = [(self.page_size, 1, latent.kv_rank + latent.rope_dim)]
        else:
            shapes = [(self.page_size, config.kv_heads, config.head_dim)] * 2
        return tuple(jax.ShapeDtypeStruct(shape, stored_dtype(dtype)) for shape in shapes)

    def encode(self, k: Array, v: Array | None, pages: Pages) -> Pages:
        """Each token's slot in each of the pool's arrays."""
        parts = (k,) if v is None else (k, v)
        return tuple(jax.lax.bitcast_convert_type(part, pages[0].dtype) for part in parts)

    def decode(self, config: AttentionConfig, stored: Pages, dtype: jnp.dtype) -> Pages:
        """Keys, and values if there are any, from slots `[rows, tile, ...]`."""
        return tuple(jax.lax.bitcast_convert_type(part, dtype) for part in stored)

    def __call__(
        self,
        config: AttentionConfig,
        q: Array,
        k: Array,
        v: Array | None,
        sinks: Array | None,
        pages: Pages,
        batch: RaggedBatch,
    ) -> tuple[Array, Pages]:
        pages = self.write(pages, k, v, batch)
        counts = jnp.diff(batch.starts)
        value_dim = config.latent.kv_rank if config.latent else config.head_dim
        mixed = jnp.zeros((*q.shape[:2], value_dim), q.dtype)

        def attend(mixed: Array, sequences: Array, tokens: Array) -> Array:
            result = self._attend(config, q, sinks, pages, batch, sequences, tokens)
            return mixed.at[tokens].set(result, mode="drop")

        # Longest first, so that a pass holds sequences of like length.
        rows = min(self.decode_rows, len(counts))
        order = jnp.argsort(jnp.where(counts == 1, -batch.lengths, 0))
        order, singles = jnp.pad(order, (0, -len(order) % rows)), (counts == 1).sum()

        def decode(index: Array, mixed: Array) -> Array:
            places = index * rows + jnp.arange(rows)
            tokens = jnp.where(places < singles, batch.starts[order[places]], len(q))
            return attend(mixed, order[places], tokens[:, None])

        mixed = jax.lax.fori_loop(0, -(-singles // rows), decode, mixed)
        if len(q) == 1:
            return mixed, pages

        size = min(self.query_tile, len(q))
        tiles = jnp.where(counts > 1, -(-counts // size), 0)
        ends = jnp.cumsum(tiles)

        def prefill(index: Array, mixed: Array) -> Array:
            sequence = (ends <= index).sum()
            first = batch.starts[sequence] + (index - (ends - tiles)[sequence]) * size
            tokens = first + jnp.arange(size)
            tokens = jnp.where(tokens < batch.starts[sequence + 1], tokens, len(q))
            return attend(mixed, sequence[None], tokens[None])

        return jax.lax.fori_loop(0, ends[-1], prefill, mixed), pages

    def write(self, pages: Pages, k: Array, v: Array | None, batch: RaggedBatch) -> Pages:
        tokens = jnp.arange(len(batch.positions))
        sequences = (tokens[:, None] >= batch.starts[1:-1]).sum(axis=1)
        page = batch.page_table[sequences, batch.positions // self.page_size]
        page = jnp.where(tokens < batch.starts[-1], page, len(pages[0]))
        slots = page, batch.positions % self.page_size
        return tuple(
            pool.at[slots].set(rows, mode="drop")
            for pool, rows in zip(pages, self.encode(k, v, pages), strict=True)
        )

    def _attend(
        self,
        config: AttentionConfig,
        q: Array,
        sinks: Array | None,
        pages: Pages,
        batch: RaggedBatch,
        sequences: Int[Array, " rows"],
        tokens: Int[Array, "rows queries"],
    ) -> Array:
        """A running softmax over tiles of keys. A token index of `len(q)` is padding."""
        (rows, queries), kv_heads = tokens.shape, 1 if config.latent else config.kv_heads
        positions = jnp.where(tokens < len(q), batch.positions[tokens], -1)
        grouped = q[tokens].reshape(rows, queries, kv_heads, -1, q.shape[-1])
        pages_per_tile = max(1, self.key_tile // self.page_size)
        tile = pages_per_tile * self.page_size
        first = jnp.zeros(rows, jnp.int32)
        if config.window:
            first = jnp.maximum(positions[:, 0] - config.window + 1, 0) // tile
        last = positions.max(axis=1)

        def absorb(step: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, total, mixed = state
            index = (first + step)[:, None]
            ids = batch.page_table[
                sequences[:, None], index * pages_per_tile + jnp.arange(pages_per_tile)
            ]
            stored = tuple(pool[ids].reshape(rows, tile, *pool.shape[2:]) for pool in pages)
            keys, *others = self.decode(config, stored, q.dtype)
            values = others[0] if others else keys[..., : mixed.shape[-1]]
            slots = index * tile + jnp.arange(tile)
            values = jnp.where((slots <= last[:, None])[..., None, None], values, 0)
            age = (positions[:, :, None] - slots[:, None, :])[:, None, None]
            visible = (age >= 0) & (age < config.window) if config.window else age >= 0
            scores = scale_scores(config, einsum("rqkgd,rskd->rkgqs", grouped, keys))
            scores = jnp.where(visible, scores, MASKED)
            new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
            shares = jnp.where(visible, jnp.exp(scores - new_peak), 0)
            decay = jnp.exp(peak - new_peak)
            update = einsum("rkgqs,rskd->rkgqd", shares.astype(q.dtype), values)
            return new_peak, total * decay + shares.sum(-1, keepdims=True), mixed * decay + update

        shape = (rows, kv_heads, grouped.shape[3], queries)
        peak, total = (
            jnp.full((*shape, 1), MASKED, jnp.float32),
            jnp.zeros((*shape, 1), jnp.float32),
        )
        if sinks is not None:  # A sink is a first key with no value.
            peak = jnp.broadcast_to(
                sinks.astype(jnp.float32).reshape(kv_heads, -1, 1, 1), peak.shape
            )
            total += 1
        value_dim = config.latent.kv_rank if config.latent else config.head_dim
        state = peak, total, jnp.zeros((*shape, value_dim), jnp.float32)
        _, total, mixed = jax.lax.fori_loop(0, (last // tile - first).max() + 1, absorb, state)
        mixed = jnp.moveaxis(mixed / total, 3, 1)
        return mixed.reshape(rows, queries, -1, value_dim).astype(q.dtype)


@dataclasses.dataclass(frozen=True)
class Int8XlaAttention(XlaAttention):
    """A token has a scale for each KV head. The pool's arrays alternate: bytes, then scales."""

    def page(self, config: AttentionConfig, dtype: jnp.dtype) -> tuple[jax.ShapeDtypeStruct, ...]:
        return tuple(
            jax.ShapeDtypeStruct(*array)
            for page in super().page(config, dtype)
            for array in ((page.shape, jnp.int8), (page.shape[:-1], jnp.float32))
        )

    def encode(self, k: Array, v: Array | None, pages: Pages) -> Pages:
        parts = (Quantized.of(part, (2,)) for part in ((k,) if v is None else (k, v)))
        return tuple(array for part in parts for array in (part.values, part.scales[..., 0]))

    def decode(self, config: AttentionConfig, stored: Pages, dtype: jnp.dtype) -> Pages:
        pairs = zip(stored[0::2], stored[1::2], strict=True)
        return tuple((values * scales[..., None]).astype(dtype) for values, scales in pairs)
