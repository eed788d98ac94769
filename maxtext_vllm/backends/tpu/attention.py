"""tpu-inference's ragged paged attention, as one of our back ends."""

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
from maxtext_vllm.backends.paged import Pages, RaggedBatch

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TpuAttention:
    """Heads of 64 have a kernel, and a cache layout, of their own."""

    page_size: int
    general: Callable[..., Any] = kernel.ragged_paged_attention
    for_64: Callable[..., Any] = kernel_hd64.ragged_paged_attention_hd64
    name = "tpu-inference's Pallas kernel"
    writes_first = False

    def page(self, config: AttentionConfig, dtype: jnp.dtype) -> tuple[jax.ShapeDtypeStruct, ...]:
        module = kernel_hd64 if config.head_dim == 64 else kernel
        shape = module.get_kv_cache_shape(
            1, self.page_size, config.kv_heads, config.head_dim, dtype
        )
        return (jax.ShapeDtypeStruct(shape[1:], dtype),)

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
        # The kernel has a quicker loop for the one-token sequences that lead the batch.
        counts = jnp.diff(batch.starts)
        decodes = jnp.cumprod(counts == 1).sum()
        kinds = jnp.stack([decodes, decodes, (counts > 0).sum()]).astype(jnp.int32)
        arguments = q, k, v, pages[0], batch.lengths, batch.page_table.ravel(), batch.starts, kinds
        attend = self.general
        if config.head_dim == 64:
            attend = functools.partial(self.for_64, attention_sink=sinks)
        mixed, cache = attend(
            *arguments,
            sm_scale=config.query_scale,
            sliding_window=config.window,
            soft_cap=config.soft_cap,
        )
        return mixed.astype(q.dtype), (cache,)


@functools.cache
def offer(config: AttentionConfig, dtype: jnp.dtype, page_size: int) -> TpuAttention | None:
    lacks = {
        "latent attention": config.latent,
        "attention sinks unless heads are 64 wide": config.sinks and config.head_dim != 64,
        "float16": dtype == jnp.float16,
    }
    for feature in filter(lacks.get, lacks):
        logger.warning("The TPU kernel has no %s, so XLA's slower attention serves.", feature)
        return None
    return TpuAttention(page_size)
