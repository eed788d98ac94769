"""Paged attention that reads the pages where they lie.

A page holds keys as `[kv_heads, dim, slots]`, so that scores vectorise over slots, and values as
`[kv_heads, slots, dim]`, so that their sum vectorises over the head.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from maxtext_vllm.architecture import AttentionConfig
from maxtext_vllm.kernels.cpu.matmul import DTYPES
from maxtext_vllm.kernels.paged import Pages, RaggedBatch, stored_dtype

_LANES = 16  # Of the widest vector that the kernel may be built for.


@dataclasses.dataclass(frozen=True)
class CpuAttention:
    page_size: int
    name = "the CPU kernel"
    writes_first = True

    def serves(self, config: AttentionConfig, dtype: jnp.dtype) -> bool:
        return self.page_size % _LANES == 0 and dtype in DTYPES and config.latent is None

    def page(self, config: AttentionConfig, dtype: jnp.dtype) -> tuple[jax.ShapeDtypeStruct, ...]:
        heads, dim, stored = config.kv_heads, config.head_dim, stored_dtype(dtype)
        return (
            jax.ShapeDtypeStruct((heads, dim, self.page_size), stored),
            jax.ShapeDtypeStruct((heads, self.page_size, dim + -dim % _LANES), stored),
        )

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
        assert v is not None
        sinks = jnp.full(config.heads, -jnp.inf) if sinks is None else sinks
        results = [jax.ShapeDtypeStruct(q.shape, jnp.float32)]
        results += [jax.ShapeDtypeStruct(pool.shape, pool.dtype) for pool in pages]
        call = jax.ffi.ffi_call("maxtext_attention", results, input_output_aliases={7: 1, 8: 2})
        mixed, keys, values = call(
            *(x.astype(jnp.float32) for x in (q, k, v, sinks)),
            batch.starts,
            batch.lengths,
            batch.page_table,
            *pages,
            window=np.int64(config.window or 0),
            scale=np.float32(config.query_scale),
            soft_cap=np.float32(config.soft_cap or 0),
        )
        return mixed.astype(q.dtype), (keys, values)
