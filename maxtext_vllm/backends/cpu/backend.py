"""The back end for one CPU device, with products and attention in C++."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from maxtext_vllm.backends.base import Backend
from maxtext_vllm.backends.cpu import fused, library, sparse_attention
from maxtext_vllm.backends.cpu.attention import CpuAttention
from maxtext_vllm.backends.cpu.linear import (
    PackedLinearMethod,
    PackedProducts,
    PackedScaledMethod,
    PackedShortsMethod,
)
from maxtext_vllm.backends.cpu.lora import lora_matmul
from maxtext_vllm.backends.cpu.matmul import DTYPES, INPUT_BLOCK, ROWS_IN_WORD
from maxtext_vllm.backends.cpu.recurrence import CpuRecurrence
from maxtext_vllm.backends.cpu.tree_attention import CpuTreeAttention
from maxtext_vllm.backends.paged import KVPages, PagedAttention
from maxtext_vllm.backends.recurrence import PagedRecurrence
from maxtext_vllm.backends.sparse import Lines, Region
from maxtext_vllm.backends.xla.heads import Heads
from maxtext_vllm.backends.xla.sparse_attention import IndexQueries
from maxtext_vllm.lora.method import LoraStacks
from maxtext_vllm.model.architecture import Activation, AttentionConfig, DeltaNetConfig, Norm
from maxtext_vllm.model.batch import ForwardBatch
from maxtext_vllm.quant.base import FloatLinearMethod, PreparingMethod, ServingMatrix
from maxtext_vllm.quant.coded import CodedMatrix, Layout, bits_of
from maxtext_vllm.quant.eight_bit import EightBit
from maxtext_vllm.utils import host


@dataclasses.dataclass(frozen=True)
class CpuTrainingBackend(Backend):
    """Plain XLA, but for attention over prefix trees. It runs on any number of CPU devices."""

    def tree_kernel(self) -> CpuTreeAttention | None:
        return CpuTreeAttention() if library.available() else None


@dataclasses.dataclass(frozen=True)
class CpuBackend(Backend):
    name = "CPU"
    matmul_name = sparse_name = "the CPU kernel"
    fused_residual_tokens = 512
    splits_latent_kernel = True  # XLA would copy and widen it in every step.

    def token_buckets(self, dtype: jnp.dtype) -> tuple[int, ...]:
        """Returns a few small sizes.

        The kernels skip padding, and longer passes only spill out of the processor's caches.
        """
        return 1, 4, 16, 32, 64, 128, 256, 512

    def linear_method(self, int8: bool, rounds_input: bool = False) -> FloatLinearMethod:
        return PackedLinearMethod(
            int8, rounds_input and library.has_byte_dots() and not library.has_amx()
        )

    def tower_method(self) -> FloatLinearMethod:
        if library.has_short_dots() and not library.has_amx():
            return PackedShortsMethod()
        return super().tower_method()

    def scaled_method(self, layout: Layout, depth: int) -> PreparingMethod[CodedMatrix]:
        if bits_of(layout.code) == 4 and math.gcd(layout.group, depth) % ROWS_IN_WORD:
            return super().scaled_method(layout, depth)
        return PackedScaledMethod(layout.code, layout.input_block > 0)

    def input_block(self, layout: Layout, depth: int, dtype: jnp.dtype) -> int:
        """Returns a short block, which costs a processor little, and keeps outliers to itself."""
        integers = layout.code == "int4" or (layout.code == "int8" and not layout.has_zeros)
        in_blocks = not (min(layout.group, depth) % INPUT_BLOCK or depth % (2 * INPUT_BLOCK))
        by_amx = layout.code == "int8" and layout.group >= depth and library.has_amx()  # Exactly.
        return (
            INPUT_BLOCK if integers and in_blocks and library.has_byte_dots() and not by_amx else 0
        )

    def gated_matmul(
        self, x: Array, matrices: ServingMatrix, activation: Activation, num_tokens: Array | None
    ) -> Array | None:
        method, arrays = matrices.method, matrices.arrays
        if activation != "silu" or not isinstance(method, PackedProducts):
            return None
        return method.silu_gated(x, arrays, num_tokens)

    def add_and_norm(
        self, norm: Norm, x: Array, update: Array, scale: Array
    ) -> tuple[Array, Array]:
        if x.dtype == update.dtype == jnp.float32:
            return fused.add_and_norm(norm, x, update, scale)
        return super().add_and_norm(norm, x, update, scale)

    def position_and_write(
        self,
        config: AttentionConfig,
        norm: Norm,
        projected: Heads,
        kernel: PagedAttention,
        cache: KVPages,
        batch: ForwardBatch,
    ) -> tuple[Array, KVPages] | None:
        ours = isinstance(kernel, CpuAttention) and batch.rope_positions is None
        if ours and fused.can_position(config, projected, cache):
            return fused.position_and_write(config, norm, projected, cache, batch)
        return None

    def lora_matmul(
        self, x: Array, products: Sequence[Array], stacks: LoraStacks, slots: Array
    ) -> Sequence[Array]:
        if all(array.dtype == jnp.float32 for array in (x, *products)):
            return lora_matmul(x, products, stacks, slots)
        return super().lora_matmul(x, products, stacks, slots)

    def paged_attention(
        self, config: AttentionConfig, dtype: jnp.dtype, page_size: int, quantized: EightBit | None
    ) -> PagedAttention:
        kernel = CpuAttention(page_size, quantized)
        if kernel.serves(config, dtype):
            return kernel
        return super().paged_attention(config, dtype, page_size, quantized)

    def top_keys(
        self, top_k: int, queries: IndexQueries, lines: Lines, region: Region, batch: ForwardBatch
    ) -> Array:
        choose = sparse_attention.top_keys if queries.q.dtype in DTYPES else super().top_keys
        return choose(top_k, queries, lines, region, batch)

    def sparse_attention(
        self, config: AttentionConfig, q: Array, lines: Lines, addresses: Array, sinks: Array | None
    ) -> Array:
        attend = (
            sparse_attention.sparse_attention if q.dtype in DTYPES else super().sparse_attention
        )
        return attend(config, q, lines, addresses, sinks)

    def paged_recurrence(
        self, config: DeltaNetConfig, dtype: jnp.dtype, page_size: int
    ) -> PagedRecurrence:
        return CpuRecurrence(page_size)

    def empty(self, shape: tuple[int, ...], dtype: jnp.dtype) -> Array:
        """Reserves an array without writing to it, so the host commits memory as pages are used."""
        return jax.ffi.ffi_call("maxtext_reserve", jax.ShapeDtypeStruct(shape, dtype))()

    def weights_loaded(self, arrays: list[Array]) -> None:
        host.keep_temporaries()
        large = (array for array in arrays if array.nbytes >= 2**16)
        host.use_huge_pages((array.unsafe_buffer_pointer(), array.nbytes) for array in large)
