"""Paged attention as a Pallas kernel for Triton, over the XLA back end's pages.

JAX's own GPU kernel takes one token a sequence, and no window or sinks. This one takes a ragged
batch: a program attends from one tile of a sequence's rows to one KV head, a page at a time.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array

from maxtext_vllm.architecture import AttentionConfig
from maxtext_vllm.backends.paged import Pages, RaggedBatch
from maxtext_vllm.backends.xla.attention import XlaAttention
from maxtext_vllm.backends.xla.dense_attention import MASKED, scale_scores
from maxtext_vllm.backends.xla.matmul import precision

_LEAST = 16  # Triton's products take no shorter side.


@dataclasses.dataclass(frozen=True)
class GpuAttention(XlaAttention):
    interpret: bool = False
    name = "the Pallas kernel"

    def serves(self, config: AttentionConfig) -> bool:
        sides = self.page_size, config.head_dim
        return config.latent is None and all(n >= _LEAST and n.bit_count() == 1 for n in sides)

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
        group, counts = config.heads // config.kv_heads, jnp.diff(batch.starts)
        rows = _LEAST if len(q) <= len(counts) else 4 * _LEAST

        # A sequence's rows count its tokens, then the queries of a KV head.
        tiles = -(-counts * group // rows)
        ends, index = jnp.cumsum(tiles), jnp.arange(len(q) * group // rows + len(counts))
        sequence = jnp.minimum((ends <= index[:, None]).sum(axis=1), len(counts) - 1)
        row = (index - (ends - tiles)[sequence])[:, None] * rows + jnp.arange(rows)
        live = row < counts[sequence, None] * group
        token = jnp.where(live, batch.starts[sequence, None] + row // group, len(q))
        positions = jnp.where(live, batch.positions[token], -1)
        grouped = q.reshape(len(q), config.kv_heads, group, -1).swapaxes(1, 2)
        sink = jnp.full(config.heads, MASKED) if sinks is None else sinks.astype(jnp.float32)

        tile = pl.BlockSpec((None, rows, None, config.head_dim), lambda i, head: (i, 0, head, 0))
        whole = pl.no_block_spec
        mixed = pl.pallas_call(
            functools.partial(_attend, config, self.page_size),
            out_shape=jax.ShapeDtypeStruct((len(index), rows, *k.shape[1:]), q.dtype),
            grid=(len(index), config.kv_heads),
            in_specs=[
                tile,
                pl.BlockSpec((None, rows), lambda i, head: (i, 0)),
                pl.BlockSpec((None, None, rows), lambda i, head: (head, i, 0)),
                *[whole] * 4,
            ],
            out_specs=tile,
            compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
            interpret=self.interpret,
        )(
            grouped[token, row % group],
            positions,
            sink.reshape(config.kv_heads, group)[:, row % group],
            sequence.astype(jnp.int32),
            batch.page_table,
            *pages,
        )
        result = jnp.zeros_like(grouped).at[token, row % group].set(mixed, mode="drop")
        return result.swapaxes(1, 2).reshape(q.shape), pages


def _attend(config: AttentionConfig, page_size: int, *refs: Any) -> None:
    q_ref, positions_ref, sinks_ref, sequence_ref, table_ref, keys_ref, values_ref, out_ref = refs
    q, positions, head = q_ref[...], positions_ref[...], pl.program_id(1)
    sequence, last = sequence_ref[pl.program_id(0)], positions.max()
    first = jnp.int32(0)
    if config.window:
        oldest = jnp.where(positions < 0, last, positions).min() - config.window + 1
        first = jnp.maximum(oldest, 0) // page_size

    def dot(a: Array, b: Array, contracted: int) -> Array:
        axes = ((1,), (contracted,)), ((), ())
        return jax.lax.dot_general(a, b, axes, precision(a.dtype), jnp.float32)

    def absorb(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, mixed = state
        page, slots = table_ref[sequence, index], index * page_size + jnp.arange(page_size)
        keys, values = (
            jax.lax.bitcast_convert_type(ref[page, :, head, :], q.dtype)
            for ref in (keys_ref, values_ref)
        )
        age = positions[:, None] - slots[None, :]
        visible = (age >= 0) & (age < config.window) if config.window else age >= 0
        scores = jnp.where(visible, scale_scores(config, dot(q, keys, 1)), MASKED)
        new_peak = jnp.maximum(peak, scores.max(axis=1))
        shares = jnp.where(visible, jnp.exp(scores - new_peak[:, None]), 0)
        decay = jnp.exp(peak - new_peak)
        update = dot(shares.astype(q.dtype), jnp.where(slots[:, None] <= last, values, 0), 0)
        return new_peak, total * decay + shares.sum(axis=1), mixed * decay[:, None] + update

    # A sink is a first key with no value. With none, its weight decays to nothing.
    state = sinks_ref[...], jnp.ones(len(q), jnp.float32), jnp.zeros(q.shape, jnp.float32)
    _, total, mixed = jax.lax.fori_loop(first, (last + page_size) // page_size, absorb, state)
    out_ref[...] = (mixed / total[:, None]).astype(out_ref.dtype)
