"""The back end for TPUs. XLA has its own kernel for grouped products there."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array

from maxtext_vllm.architecture import AttentionConfig, DeltaNetConfig, LayerConfig
from maxtext_vllm.backends import self_check, tpu
from maxtext_vllm.backends.base import TPU_SETTING, Backend
from maxtext_vllm.backends.paged import PagedAttention
from maxtext_vllm.backends.recurrence import PagedRecurrence
from maxtext_vllm.backends.tpu.flash_attention import flash_attention
from maxtext_vllm.batch import DenseBatch
from maxtext_vllm.quant.base import FloatLinearMethod
from maxtext_vllm.quant.eight_bit import EightBit


@dataclasses.dataclass(frozen=True)
class TpuBackend(Backend):
    platform: str = "tpu"

    name = "TPU"

    def page_size(self, max_length: int, max_sequences: int) -> int:
        return tpu.page_size(max_length, max_sequences)

    def paged_attention(
        self, config: AttentionConfig, dtype: jnp.dtype, page_size: int, quantized: EightBit | None
    ) -> PagedAttention:
        # Not at the top: a trainer needs no tpu-inference.
        from maxtext_vllm.backends.tpu import attention, latent_attention

        if not attention.serves(config, dtype, bool(quantized)):
            return super().paged_attention(config, dtype, page_size, quantized)
        if config.latent:
            return latent_attention.TpuLatentAttention(page_size)
        return attention.TpuAttention(page_size)

    def paged_recurrence(
        self, config: DeltaNetConfig, dtype: jnp.dtype, page_size: int
    ) -> PagedRecurrence:
        from maxtext_vllm.backends.tpu import recurrence

        if recurrence.serves(config):
            return recurrence.TpuRecurrence(page_size)
        return super().paged_recurrence(config, dtype, page_size)

    def empty(self, shape: tuple[int, ...], dtype: jnp.dtype) -> Array:
        """The kernel gives a weight of 0 to values behind a window, which must be finite."""
        return jnp.zeros(shape, dtype)

    def check_serving(
        self,
        layer: LayerConfig,
        kernel: PagedAttention | PagedRecurrence,
        method: FloatLinearMethod,
        dtype: jnp.dtype,
        device: jax.Device,
    ) -> None:
        check = self_check.SelfCheck(self, dtype, device, TPU_SETTING, stale=0)
        if isinstance(layer.attention, DeltaNetConfig) or layer.attention.latent:
            self_check.paged_kernel(check, layer, kernel)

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
