"""The back end for TPUs. XLA has its own kernel for grouped products there."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array

from maxtext_vllm.architecture import AttentionConfig, LayerConfig
from maxtext_vllm.backends import self_check, tpu
from maxtext_vllm.backends.base import TPU_SETTING, Backend
from maxtext_vllm.backends.paged import PagedAttention
from maxtext_vllm.backends.tpu.flash_attention import flash_attention
from maxtext_vllm.batch import DenseBatch


@dataclasses.dataclass(frozen=True)
class TpuBackend(Backend):
    platform: str = "tpu"

    name = "TPU"

    def page_size(self, max_length: int, max_sequences: int) -> int:
        return tpu.page_size(max_length, max_sequences)

    def paged_attention(
        self, config: AttentionConfig, dtype: jnp.dtype, page_size: int, int8: bool
    ) -> PagedAttention:
        from maxtext_vllm.backends.tpu import attention  # A trainer needs no tpu-inference.

        if attention.serves(config, dtype, int8):
            return attention.TpuAttention(page_size)
        return super().paged_attention(config, dtype, page_size, int8)

    def dense_attention(
        self,
        config: AttentionConfig,
        q: Array,
        k: Array,
        v: Array,
        sinks: Array | None,
        batch: DenseBatch,
    ) -> Array:
        return flash_attention(config, q, k, v, sinks, batch)

    def check_training(self, layer: LayerConfig, dtype: jnp.dtype, device: jax.Device) -> None:
        check = self_check.SelfCheck(self, dtype, device, TPU_SETTING)
        self_check.dense_attention(check, layer.attention)
