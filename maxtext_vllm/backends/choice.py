"""Which paged attention serves a layer."""

import jax.numpy as jnp

from maxtext_vllm import host
from maxtext_vllm.architecture import AttentionConfig
from maxtext_vllm.backends.cpu.attention import CpuAttention
from maxtext_vllm.backends.paged import PagedAttention
from maxtext_vllm.backends.xla.attention import Int8XlaAttention, XlaAttention
from maxtext_vllm.errors import ConfigError


def attention_kernel(
    config: AttentionConfig,
    dtype: jnp.dtype,
    page_size: int,
    platform: str,
    *,
    native: bool,
    int8: bool,
) -> PagedAttention:
    if native and CpuAttention(page_size).serves(config, dtype):
        return CpuAttention(page_size, int8)
    xla = Int8XlaAttention if int8 else XlaAttention
    if platform == "cpu":
        return xla(page_size)
    if platform == "gpu" and host.choice("MAXTEXT_VLLM_GPU_ATTENTION", "xla", "pallas") == "pallas":
        from maxtext_vllm.backends.gpu.attention import GpuAttention  # Pallas is slow to import.

        if int8 or not GpuAttention(page_size).serves(config):
            raise ConfigError(
                "The Pallas kernel needs head and page sizes that are powers of two, and has no "
                "latent attention or 8-bit cache. Unset MAXTEXT_VLLM_GPU_ATTENTION."
            )
        return GpuAttention(page_size)
    return xla(page_size, decode_rows=64, query_tile=512, key_tile=512)
