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

from maxtext_vllm.backends.cpu.matmul import DTYPES
from maxtext_vllm.backends.paged import KVPages, stored_dtype
from maxtext_vllm.model.architecture import AttentionConfig
from maxtext_vllm.model.batch import ForwardBatch
from maxtext_vllm.quant.eight_bit import STORED, EightBit, Quantized

_LANES = 16  # Of the widest vector that the kernel may be built for.


@dataclasses.dataclass(frozen=True)
class CpuAttention:
    page_size: int
    quantized: EightBit | None = None
    name = "the CPU kernel"
    writes_first = True

    def serves(self, config: AttentionConfig, dtype: jnp.dtype) -> bool:
        return self.page_size % _LANES == 0 and dtype in DTYPES and config.latent is None

    def page(self, config: AttentionConfig, dtype: jnp.dtype) -> KVPages:
        heads = config.kv_heads
        dim = config.head_dim
        stored = STORED[self.quantized] if self.quantized else stored_dtype(dtype)
        scales = jax.ShapeDtypeStruct((heads, 2, self.page_size), jnp.float32)
        return KVPages(
            keys=jax.ShapeDtypeStruct((heads, dim, self.page_size), stored),
            values=jax.ShapeDtypeStruct((heads, self.page_size, dim + -dim % _LANES), stored),
            scales=scales if self.quantized else None,
        )

    def by_head(self, config: AttentionConfig, page: KVPages) -> list[np.ndarray]:
        heads, dim = config.kv_heads, config.head_dim
        keys = page.keys.reshape(heads, dim, self.page_size, -1).swapaxes(1, 2)
        values = page.values.reshape(heads, self.page_size, dim + -dim % _LANES, -1)[:, :, :dim]
        return [keys, values, *([page.scales.reshape(heads, -1)] if self.quantized else [])]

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
        if k is None or v is None:  # Given no tokens, the kernel writes none.
            k = v = jnp.zeros((0, config.kv_heads, config.head_dim))
        sinks = jnp.full(config.heads, -jnp.inf) if sinks is None else sinks
        new_scales = jnp.zeros(0)  # The handler always takes scales.
        if self.quantized:
            both = Quantized.of(jnp.stack([k, v], axis=2), (3,), self.quantized)
            k, v = jnp.unstack(both.values, axis=2)
            new_scales = both.scales
        arrays = cache.keys, cache.values, cache.scales if self.quantized else jnp.zeros(0)
        results = [jax.ShapeDtypeStruct(q.shape, jnp.float32)]
        results += [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
        aliases = {9 + index: 1 + index for index in range(3 if self.quantized else 2)}
        call = jax.ffi.ffi_call("maxtext_attention", results, input_output_aliases=aliases)
        output, keys, values, scales = call(
            *(x.astype(jnp.float32) for x in (q, k, v, new_scales, sinks)),
            batch.query_start_loc,
            batch.seq_lens,
            batch.block_tables,
            jnp.zeros(0, jnp.int32) if batch.last_visible is None else batch.last_visible,
            *arrays,
            window=np.int64(config.window or 0),
            chunk=np.int64(config.chunk or 0),
            scale=np.float32(config.query_scale),
            soft_cap=np.float32(config.soft_cap or 0),
        )
        return output.astype(q.dtype), KVPages(keys, values, scales if self.quantized else None)
