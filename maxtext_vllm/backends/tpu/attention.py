"""tpu-inference's ragged paged attention, behind our interface."""

import dataclasses
import functools
import logging
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array
from tpu_inference.kernels.ragged_paged_attention.v3 import kernel, kernel_hd64

from maxtext_vllm.backends.paged import KVPages, write_tokens
from maxtext_vllm.backends.xla.attention import ACCELERATOR_TILES, XlaAttention
from maxtext_vllm.compat.tpu_inference import attention as tpu_attention
from maxtext_vllm.model.architecture import AttentionConfig
from maxtext_vllm.model.batch import ForwardBatch

logger = logging.getLogger(__name__)


def distribution(batch: ForwardBatch) -> Array:
    """Returns the kernels' sequence counts: the leading one-token sequences (twice), and all.

    The kernels have a quicker loop for the one-token sequences that lead the batch.
    """
    query_lens = jnp.diff(batch.query_start_loc)
    decodes = jnp.cumprod(query_lens == 1).sum()
    return jnp.stack([decodes, decodes, (query_lens > 0).sum()]).astype(jnp.int32)


def exact_products(dtype: jnp.dtype) -> AbstractContextManager[None]:
    """Returns a context that keeps float32 products exact.

    These kernels ask for no precision, so a TPU would round float32 operands to bfloat16.
    """
    return jax.default_matmul_precision("highest" if dtype == jnp.float32 else None)


def _module(config: AttentionConfig) -> Any:
    return kernel_hd64 if config.head_dim == 64 else kernel


@dataclasses.dataclass(frozen=True)
class _XlaOnKernelsPages(XlaAttention):
    """Serves a pass in which an image's tokens see each other. The kernel has no such mask."""

    def decode(self, config: AttentionConfig, stored: KVPages, dtype: jnp.dtype) -> KVPages:
        rows, tile = stored.keys.shape[:2]
        width = 64 if config.head_dim == 64 else stored.keys.shape[-1]
        both = stored.keys.reshape(rows, tile, -1, width)[:, :, : 2 * config.kv_heads]
        return KVPages(both[:, :, 0::2, : config.head_dim], both[:, :, 1::2, : config.head_dim])


@dataclasses.dataclass(frozen=True)
class TpuAttention:
    """Paged attention on a TPU. Heads of size 64 have their own kernel and cache layout."""

    page_size: int
    name = "tpu-inference's Pallas kernel"
    writes_first = False

    def page(self, config: AttentionConfig, dtype: jnp.dtype) -> KVPages:
        shape = _module(config).get_kv_cache_shape(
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
        if batch.last_visible is not None:
            if k is not None:
                merged = KVPages(_module(config).merge_kv(k, v))
                cache = write_tokens(cache, merged, batch, self.page_size)
            plain = _XlaOnKernelsPages(self.page_size, *ACCELERATOR_TILES)
            return plain(config, q, None, None, sinks, cache, batch)
        if config.head_dim == 64:
            attend = functools.partial(
                kernel_hd64.ragged_paged_attention_hd64, attention_sink=sinks
            )
            tables, window = batch.block_tables, config.window
        else:
            tables, window, blocks = self._general_arguments(config, q, cache, batch)
            if k is not None and tpu_attention.may_skip_writes(len(q), window):
                cache = write_tokens(cache, KVPages(kernel.merge_kv(k, v)), batch, self.page_size)
                k = None
            attend = functools.partial(
                kernel.ragged_paged_attention, update_kv_cache=k is not None, **blocks
            )
        if k is None:
            k, v = jnp.zeros((2, len(q), config.kv_heads, config.head_dim), q.dtype)
        with exact_products(q.dtype):
            output, written = attend(
                q,
                k,
                v,
                cache.keys,
                batch.seq_lens,
                tables.ravel(),
                batch.query_start_loc,
                distribution(batch),
                sm_scale=config.query_scale,
                sliding_window=window,
                soft_cap=config.soft_cap,
            )
        return output.astype(q.dtype), KVPages(written)

    def _general_arguments(
        self, config: AttentionConfig, q: Array, cache: KVPages, batch: ForwardBatch
    ) -> tuple[Array, int | None, dict[str, tpu_attention.Blocks]]:
        """Returns the page tables, the window and the block sizes that the general kernel gets."""
        tables = batch.block_tables
        length = tables.shape[1] * self.page_size
        window = config.window if config.window and config.window < length else None
        dtypes = q.dtype, cache.keys.dtype
        sizes = (
            config.heads,
            config.kv_heads,
            config.head_dim,
            self.page_size,
            len(q),
            *tables.shape,
        )
        decode, mixed = (
            tpu_attention.whole_blocks(kernel.get_default_block_sizes(*dtypes, *sizes, case=case))
            for case in (kernel.RpaCase.DECODE, kernel.RpaCase.MIXED)
        )
        margin = max(window or 0, -length % decode.keys - 1, -length % mixed.keys - 1)
        tables = tpu_attention.without_overflow(tables, self.page_size, margin)
        return tables, window, {"d_block_sizes": decode, "m_block_sizes": mixed}


@functools.cache
def serves(config: AttentionConfig, dtype: jnp.dtype, quantized: bool) -> bool:
    odd_group = dtype != jnp.float32 and config.heads // config.kv_heads % 2
    lacks = {
        "attention within chunks": config.chunk,
        "shared KV for heads that are 64 wide": config.shared_kv and config.head_dim == 64,
        "attention sinks unless heads are 64 wide": config.sinks and config.head_dim != 64,
        "attention sinks for an odd number of heads to a KV head": config.sinks and odd_group,
        "float16": dtype == jnp.float16,
        "8-bit cache": quantized,
    }
    if missing := [feature for feature, needed in lacks.items() if needed]:
        logger.warning("The TPU kernel has no %s, so XLA's slower attention serves.", missing[0])
    return not missing
