"""The back ends for TPUs. Training takes XLA's own kernel for grouped products."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from maxtext_vllm.backends import fused_checks, self_check, sparse_checks, tpu
from maxtext_vllm.backends.base import TPU_SETTING, Backend
from maxtext_vllm.backends.paged import PagedAttention
from maxtext_vllm.backends.recurrence import PagedRecurrence
from maxtext_vllm.backends.sparse import Lines, Region, SparsePages
from maxtext_vllm.backends.tpu import top_keys
from maxtext_vllm.backends.tpu.flash_attention import flash_attention
from maxtext_vllm.backends.xla.sparse_attention import IndexQueries
from maxtext_vllm.backends.xla.streams import Hidden, StreamWeights, Write
from maxtext_vllm.model.architecture import (
    AttentionConfig,
    Code,
    DeltaNetConfig,
    LayerConfig,
    Streams,
)
from maxtext_vllm.model.batch import DenseBatch, ForwardBatch
from maxtext_vllm.quant.base import FloatLinearMethod
from maxtext_vllm.quant.coded import Layout
from maxtext_vllm.quant.eight_bit import EightBit
from maxtext_vllm.quant.scaled import ScaledMatrix

type Options = tuple[tuple[str, str], ...]

# The prompt passes the attention kernels' blocks of up to 2,048 keys. The second step is shorter
# than the check's window, since the general kernel stores such a step's keys by itself.
_ATTENTION_STEPS = self_check.Step((2300, 3, 40), 2560), self_check.Step((1, 2, 50), 64)


@dataclasses.dataclass(frozen=True)
class TpuBackend(Backend):
    platform: str = "tpu"

    name = "TPU"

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

    def check_trees(self, layer: LayerConfig, dtype: jnp.dtype, device: jax.Device) -> None:
        check = self_check.SelfCheck(self, dtype, device, TPU_SETTING)
        self_check.dense_attention(check, layer.softmax_attention, trees=True)

    def check_training(self, layer: LayerConfig, dtype: jnp.dtype, device: jax.Device) -> None:
        check = self_check.SelfCheck(self, dtype, device, TPU_SETTING)
        self_check.dense_attention(check, layer.softmax_attention)


@dataclasses.dataclass(frozen=True)
class TpuServingBackend(TpuBackend):
    """Serves with tpu-inference's and tokamax's kernels.

    Each is imported only when it is needed, since importing it changes the process.
    """

    step_options: Options = ()
    sampling_options: Options = ()
    generation: int = 6
    eight_bit: tuple[Code, ...] = ()  # What the matrix units multiply.
    least_group: int = 0  # With fewer rows to a scale, the kernel decodes the weights first.

    @classmethod
    def on(cls, device: jax.Device) -> "TpuServingBackend":
        """Returns a back end with the compiler options that tpu-inference uses on this device."""
        from jax.experimental.pallas import tpu as pltpu
        from tpu_inference.models.common import compiler_options

        # They depend on the chip's memory, and the chip need not be the default device.
        chip = jax.sharding.AbstractDevice(device.device_kind, 1, device.platform)
        with jax.sharding.use_abstract_mesh(
            jax.sharding.AbstractMesh((), (), abstract_device=chip)
        ):
            info = pltpu.get_tpu_info()
            rates: dict[Code, int] = {
                "int8": info.int8_ops_per_second,
                "fp8": info.fp8_ops_per_second,
            }
            return cls(
                step_options=tuple(compiler_options.get_step_fn_compiler_options().items()),
                sampling_options=tuple(compiler_options.get_sampling_compiler_options().items()),
                generation=info.generation,
                eight_bit=tuple(code for code, rate in rates.items() if rate),
                least_group=info.mxu_column_size,
            )

    def compiler_options(self, quantized: bool) -> dict[str, Any]:
        return dict(self.step_options)

    def sampler_options(self) -> dict[str, Any]:
        return dict(self.sampling_options)

    def input_block(self, layout: Layout, depth: int, dtype: jnp.dtype) -> int:
        """Returns the whole depth: a token has one scale."""
        plain = dtype == jnp.bfloat16 and not (layout.has_zeros or layout.act_order)
        native = layout.code in self.eight_bit and min(layout.group, depth) >= self.least_group
        return depth if plain and native else 0

    def page_size(self, max_length: int, max_sequences: int) -> int:
        return tpu.page_size(max_length, max_sequences)

    def paged_attention(
        self, config: AttentionConfig, dtype: jnp.dtype, page_size: int, quantized: EightBit | None
    ) -> PagedAttention:
        from maxtext_vllm.backends.tpu import attention, latent_attention

        if not attention.serves(config, dtype, bool(quantized)):
            return super().paged_attention(config, dtype, page_size, quantized)
        if config.latent:
            return latent_attention.TpuLatentAttention(page_size)
        return attention.TpuAttention(page_size)

    def paged_recurrence(
        self, config: DeltaNetConfig, dtype: jnp.dtype, page_size: int
    ) -> PagedRecurrence:
        from maxtext_vllm.backends.tpu import delta_attention, recurrence

        if recurrence.serves(config):
            return recurrence.TpuRecurrence(page_size)
        if delta_attention.serves(config, self.generation):
            return delta_attention.TpuDeltaAttention(page_size)
        return super().paged_recurrence(config, dtype, page_size)

    def top_keys(
        self, top_k: int, queries: IndexQueries, lines: Lines, region: Region, batch: ForwardBatch
    ) -> Array:
        choose = top_keys.top_keys if top_keys.serves(region) else super().top_keys
        return choose(top_k, queries, lines, region, batch)

    def read_streams(
        self, streams: Streams, norm_epsilon: float, hidden: Hidden, weights: StreamWeights
    ) -> tuple[Array, Array]:
        from maxtext_vllm.backends.tpu import streams as kernels

        if kernels.serves(hidden, streams.count):
            return kernels.read_streams(streams, norm_epsilon, hidden, weights)
        return super().read_streams(streams, norm_epsilon, hidden, weights)

    def write_streams(self, hidden: Hidden, output: Array, write: Write) -> Hidden:
        from maxtext_vllm.backends.tpu import streams as kernels

        # With no mixing, XLA too takes one pass.
        if write.mixing is not None and kernels.serves(hidden, write.weights.shape[-1]):
            return kernels.write_streams(hidden, output, write)
        return super().write_streams(hidden, output, write)

    def sinkhorn(self, streams: Streams, logits: Array) -> Array:
        from maxtext_vllm.backends.tpu import streams as kernels

        return kernels.sinkhorn(streams, logits)

    def empty(self, shape: tuple[int, ...], dtype: jnp.dtype) -> Array:
        """Returns zeros: the kernel weighs values behind a window by 0, so they must be finite."""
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
        if layer.softmax_attention:
            check = dataclasses.replace(check, steps=_ATTENTION_STEPS)
        self_check.paged_kernel(check, layer, kernel)
        self_check.expert_products(check, layer, fused=True)
        if isinstance(kernel, SparsePages) and layer.sparse_attention:
            sparse_checks.indexer(check, layer.sparse_attention, kernel)
        if layer.streams and layer.streams.kind != "gated":
            fused_checks.hyper_connection(check, layer.streams, layer.embed_dim)

    def check_layout(self, layout: Layout, dtype: jnp.dtype, device: jax.Device) -> None:
        group = min(layout.group, 256)
        small = dataclasses.replace(
            layout, group=group, input_block=layout.input_block and 4 * group
        )
        check = self_check.SelfCheck(self, dtype, device, TPU_SETTING)
        self_check.scaled_matmul(check, self_check.Sample(small, 4 * group, 256))

    def grouped_matmul(self, x: Array, kernels: Array, group_sizes: Array) -> Array:
        from maxtext_vllm.backends.tpu import grouped_matmul

        if grouped_matmul.serves(x, kernels):
            return grouped_matmul.grouped_matmul(x, kernels, group_sizes)
        return super().grouped_matmul(x, kernels, group_sizes)

    def scaled_matmul(self, x: Array, matrix: ScaledMatrix, *, in_float32: bool = False) -> Array:
        from maxtext_vllm.backends.tpu import grouped_matmul

        # XLA decodes plain integers within its own product.
        by_xla = matrix.code == "int8" and matrix.has_column_scales and not matrix.input_block
        if grouped_matmul.serves_scaled(x, matrix) and not by_xla:
            dtype = jnp.dtype(jnp.float32) if in_float32 else None
            return grouped_matmul.scaled_matmul(x, matrix[None], jnp.array([len(x)]), dtype)
        return super().scaled_matmul(x, matrix, in_float32=in_float32)

    def scaled_grouped_matmul(self, x: Array, matrices: ScaledMatrix, group_sizes: Array) -> Array:
        from maxtext_vllm.backends.tpu import grouped_matmul

        if grouped_matmul.serves_scaled(x, matrices):
            return grouped_matmul.scaled_matmul(x, matrices, group_sizes)
        return super().scaled_grouped_matmul(x, matrices, group_sizes)
