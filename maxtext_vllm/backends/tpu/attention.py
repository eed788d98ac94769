"""tpu-inference's ragged paged attention, behind our interface."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array
from tpu_inference.kernels.ragged_paged_attention.v3 import kernel, kernel_hd64

from maxtext_vllm.architecture import AttentionConfig
from maxtext_vllm.backends.paged import KVPages
from maxtext_vllm.batch import ForwardBatch

logger = logging.getLogger(__name__)


def distribution(batch: ForwardBatch) -> Array:
    """These kernels have a quicker loop for the one-token sequences that lead the batch."""
    query_lens = jnp.diff(batch.query_start_loc)
    decodes = jnp.cumprod(query_lens == 1).sum()
    return jnp.stack([decodes, decodes, (query_lens > 0).sum()]).astype(jnp.int32)


@dataclasses.dataclass(frozen=True)
class TpuAttention:
    """Heads of 64 have a kernel, and a cache layout, of their own."""

    page_size: int
    general: Callable[..., Any] = kernel.ragged_paged_attention
    for_64: Callable[..., Any] = kernel_hd64.ragged_paged_attention_hd64
    name = "tpu-inference's Pallas kernel"
    writes_first = False

    def page(self, config: AttentionConfig, dtype: jnp.dtype) -> KVPages:
        module = kernel_hd64 if config.head_dim == 64 else kernel
        shape = module.get_kv_cache_shape(
            1, self.page_size, config.kv_heads, config.head_dim, dtype
        )
        return KVPages(jax.ShapeDtypeStruct(shape[1:], dtype))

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
        attend = self.general
        if config.head_dim == 64:
            attend = functools.partial(self.for_64, attention_sink=sinks)
        if k is None:
            attend = functools.partial(attend, update_kv_cache=False)
            k = v = jnp.zeros((len(q), config.kv_heads, config.head_dim), q.dtype)
        output, written = attend(
            q,
            k,
            v,
            cache.keys,
            batch.seq_lens,
            batch.block_tables.ravel(),
            batch.query_start_loc,
            distribution(batch),
            sm_scale=config.query_scale,
            sliding_window=config.window,
            soft_cap=config.soft_cap,
        )
        return output.astype(q.dtype), KVPages(written)


@functools.cache
def serves(config: AttentionConfig, dtype: jnp.dtype, quantized: bool) -> bool:
    lacks = {
        "attention within chunks": config.chunk,
        "shared KV for heads that are 64 wide": config.shared_kv and config.head_dim == 64,
        "attention sinks unless heads are 64 wide": config.sinks and config.head_dim != 64,
        "float16": dtype == jnp.float16,
        "8-bit cache": quantized,
    }
    if missing := [feature for feature, needed in lacks.items() if needed]:
        logger.warning("The TPU kernel has no %s, so XLA's slower attention serves.", missing[0])
    return not missing
