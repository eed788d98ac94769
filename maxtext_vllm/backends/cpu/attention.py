"""Paged attention that reads the pages where they lie.

A page holds keys as `[kv_heads, dim, slots]`, so that scores vectorise over slots, and values as
`[kv_heads, slots, dim]`, so that their sum vectorises over the head. Bytes have their scales in a
third array, `[kv_heads, 2, slots]`.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from maxtext_vllm.architecture import AttentionConfig
from maxtext_vllm.backends.cpu.matmul import DTYPES
from maxtext_vllm.backends.paged import Pages, RaggedBatch, stored_dtype
from maxtext_vllm.quant.int8 import Quantized

_LANES = 16  # Of the widest vector that the kernel may be built for.


@dataclasses.dataclass(frozen=True)
class CpuAttention:
    page_size: int
    int8: bool = False
    name = "the CPU kernel"
    writes_first = True

    def serves(self, config: AttentionConfig, dtype: jnp.dtype) -> bool:
        return self.page_size % _LANES == 0 and dtype in DTYPES and config.latent is None

    def page(self, config: AttentionConfig, dtype: jnp.dtype) -> tuple[jax.ShapeDtypeStruct, ...]:
        heads, dim, size = config.kv_heads, config.head_dim, self.page_size
        shapes = (heads, dim, size), (heads, size, dim + -dim % _LANES)
        stored = jnp.int8 if self.int8 else stored_dtype(dtype)
        scales = [jax.ShapeDtypeStruct((heads, 2, size), jnp.float32)] * self.int8
        return (*(jax.ShapeDtypeStruct(shape, stored) for shape in shapes), *scales)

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
        scales, arrays = jnp.zeros(0), (*pages, jnp.zeros(0))[:3]
        if self.int8:
            both = Quantized.of(jnp.stack([k, v], axis=2), (3,))
            k, v, scales = both.values[:, :, 0], both.values[:, :, 1], both.scales
        results = [jax.ShapeDtypeStruct(q.shape, jnp.float32)]
        results += [jax.ShapeDtypeStruct(pool.shape, pool.dtype) for pool in arrays]
        aliases = {8 + index: 1 + index for index in range(len(pages))}
        mixed, *written = jax.ffi.ffi_call(
            "maxtext_attention", results, input_output_aliases=aliases
        )(
            *(x.astype(jnp.float32) for x in (q, k, v, scales, sinks)),
            batch.starts,
            batch.lengths,
            batch.page_table,
            *arrays,
            window=np.int64(config.window or 0),
            scale=np.float32(config.query_scale),
            soft_cap=np.float32(config.soft_cap or 0),
        )
        return mixed.astype(q.dtype), tuple(written[: len(pages)])
