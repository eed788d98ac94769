"""tpu-inference's latent attention, behind our interface."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array
from tpu_inference.kernels.mla.v2 import kernel

from maxtext_vllm.backends.paged import KVPages, value_dim
from maxtext_vllm.backends.tpu.attention import distribution, exact_products
from maxtext_vllm.model.architecture import AttentionConfig
from maxtext_vllm.model.batch import ForwardBatch
from maxtext_vllm.utils.integers import cdiv

_LANES = 128
_DECODE_KEYS = 2048  # So many are read at once for a one-token sequence,
_PREFILL_KEYS = 512  # and so many for a longer one,
_PREFILL_ROWS = 512  # with so many of its queries' heads.


@dataclasses.dataclass(frozen=True)
class TpuLatentAttention:
    page_size: int
    name = "tpu-inference's latent Pallas kernel"
    writes_first = False

    def page(self, config: AttentionConfig, dtype: jnp.dtype) -> KVPages:
        assert config.latent
        parts = config.latent.kv_rank, config.latent.rope_dim
        width = sum(cdiv(part, _LANES) * _LANES for part in parts)
        shape = kernel.get_kv_cache_shape(1, self.page_size, width, dtype)
        return KVPages(jax.ShapeDtypeStruct(tuple(map(int, shape[1:])), dtype))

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
        assert k is not None
        q_latent, q_rope = jnp.split(q, [value_dim(config)], axis=-1)
        width = batch.block_tables.shape[1]
        decode, prefill = (
            min(cdiv(keys, self.page_size), width) for keys in (_DECODE_KEYS, _PREFILL_KEYS)
        )
        queries = max(min(_PREFILL_ROWS // config.heads, len(q)), 1)
        with exact_products(q.dtype):
            output, written = kernel.mla_ragged_paged_attention(
                q_latent.swapaxes(0, 1),
                q_rope,
                *jnp.split(k[:, 0], [value_dim(config)], axis=-1),
                cache.keys,
                batch.seq_lens,
                batch.block_tables.ravel(),
                batch.query_start_loc,
                distribution(batch),
                sm_scale=config.query_scale,
                num_kv_pages_per_block=(decode, prefill, prefill),
                num_queries_per_block=(1, queries, queries),
                s_dtype=jnp.float32,
            )
        return output.swapaxes(0, 1).astype(q.dtype), KVPages(written)
