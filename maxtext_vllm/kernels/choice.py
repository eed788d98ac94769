"""Which paged attention serves a layer."""

import jax.numpy as jnp

from maxtext_vllm.architecture import AttentionConfig
from maxtext_vllm.kernels.cpu.attention import CpuAttention
from maxtext_vllm.kernels.paged import PagedAttention
from maxtext_vllm.kernels.xla_attention import XlaAttention


def attention_kernel(
    config: AttentionConfig, dtype: jnp.dtype, page_size: int, platform: str, *, native: bool
) -> PagedAttention:
    if native and CpuAttention(page_size).serves(config, dtype):
        return CpuAttention(page_size)
    if platform == "cpu":
        return XlaAttention(page_size)
    return XlaAttention(page_size, decode_rows=64, query_tile=512, key_tile=512)
