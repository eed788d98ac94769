"""The back end for NVIDIA GPUs, from Ampere on."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array

from maxtext_vllm.backends import fused_checks, self_check, sparse_checks
from maxtext_vllm.backends.base import GPU_SETTING, Backend
from maxtext_vllm.backends.flash import attend_with
from maxtext_vllm.backends.gpu import experts, products, terms, trials
from maxtext_vllm.backends.gpu.attention import GpuAttention
from maxtext_vllm.backends.gpu.device import Gpu
from maxtext_vllm.backends.gpu.flash_attention import flash_attention
from maxtext_vllm.backends.gpu.kernels import codes, heads, lora, routing
from maxtext_vllm.backends.gpu.kernels.codes import TiledMatrix
from maxtext_vllm.backends.gpu.kernels.norm import add_and_norm
from maxtext_vllm.backends.gpu.kernels.product import Rows
from maxtext_vllm.backends.gpu.kernels.recurrence import GpuRecurrence
from maxtext_vllm.backends.gpu.kernels.sinkhorn import sinkhorn
from maxtext_vllm.backends.gpu.kernels.sparse_attention import sparse_attention
from maxtext_vllm.backends.gpu.kernels.top_keys import top_keys
from maxtext_vllm.backends.gpu.kernels.tree_attention import GpuTreeAttention
from maxtext_vllm.backends.gpu.latent_prefill import TOKEN_MULTIPLE, latent_prefill
from maxtext_vllm.backends.paged import KVPages, PagedAttention
from maxtext_vllm.backends.recurrence import PagedRecurrence
from maxtext_vllm.backends.self_check import Sample
from maxtext_vllm.backends.sparse import Lines, Region
from maxtext_vllm.backends.xla.experts import ExpertShard, ExpertWeights, Routed, Routing
from maxtext_vllm.backends.xla.heads import Heads
from maxtext_vllm.backends.xla.latent import LatentHeads, UpKernel
from maxtext_vllm.backends.xla.sparse_attention import IndexQueries
from maxtext_vllm.lora.method import LoraStacks
from maxtext_vllm.model.architecture import (
    Activation,
    AttentionConfig,
    DeltaNetConfig,
    LayerConfig,
    MoeConfig,
    Norm,
    Streams,
)
from maxtext_vllm.model.batch import DenseBatch, ForwardBatch
from maxtext_vllm.quant.base import FloatLinearMethod, PreparingMethod, ServingMatrix
from maxtext_vllm.quant.coded import CodedMatrix, Layout
from maxtext_vllm.quant.eight_bit import EightBit
from maxtext_vllm.quant.scaled import ScaledLinearMethod, ScaledMatrix
from maxtext_vllm.utils.integers import cdiv, next_power_of_2

type Kernels = Literal["auto", "triton", "pallas"]
"""`auto` has Pallas's attention and expert kernels, and Triton's for the rest. The others have only
their own, and plain XLA where there is none."""

# Each is a program to compile. Up to 128 tokens a step only waits for its weights.
_TOKEN_BUCKETS = 8, 32, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192
_SMALL_MATRIX = 2**22  # Its product takes no longer than a launch.
_SPLIT_TOKENS = 32  # Up to so many, our product beats cuBLAS if that saves a launch after it.
_QUANTIZED = "quantized products"


def has_pallas() -> bool:
    return importlib.util.find_spec("jax.experimental.pallas.triton") is not None


def _sample(matrices: products.Matrices, tiles: int = 2, sides: int = 1) -> Sample:
    *_, depth, width = matrices.shape
    layout = matrices.layout if isinstance(matrices, TiledMatrix) else None
    return Sample.like(layout, depth, width // sides, tiles)


def _rows(x: Array) -> int:
    """Returns rows for a check, which take tiles as tall as those of `x`."""
    return next_power_of_2(len(x)) if len(x) <= 128 else 300


@dataclasses.dataclass(frozen=True)
class GpuBackend(Backend):
    """Each Triton kernel is checked on `device` before its first use, if there is one."""

    platform: str = "gpu"
    gpu: Gpu = dataclasses.field(default_factory=Gpu)
    kernels: Kernels = "auto"
    device: jax.Device | None = None
    gives_way: bool = True  # Whether a kernel that fails leaves its work to XLA, or raises.
    expanded_tokens: int = 512  # By arithmetic, expanding latent keys pays from about 400 tokens.

    name = "GPU"
    matmul_name = "cuBLAS and this package's kernels"
    sparse_name = "the Triton kernel"
    replays_graphs = True
    fused_residual_tokens = 256  # With more, cuBLAS saves a pass by adding as it multiplies.

    @classmethod
    def on(cls, device: jax.Device, kernels: Kernels) -> "GpuBackend":
        """Returns the back end for GPUs like this one, which may be another host's, or absent."""
        if kernels == "auto" and not has_pallas():
            kernels = "triton"
        present = device.client.runtime_type != "compile_only_runtime"
        own = jax.local_devices(backend=device.client) if present else [None]
        checked_on = device if device in own else own[0]
        return cls(gpu=Gpu.of(device), kernels=kernels, device=checked_on)

    @property
    def decodes_matrices(self) -> bool:
        return self.kernels == "pallas" or trials.has_failed(_QUANTIZED)

    def _triton[T](
        self,
        kernel: str,
        dtype: jnp.dtype,
        check: Callable[[self_check.SelfCheck], None],
        fast: Callable[[], T],
        plain: Callable[[], T],
    ) -> T:
        """Returns what `fast` gives with a Triton kernel, or else what `plain` does."""
        if self.kernels == "pallas":
            return plain()
        if not self.gives_way:
            return fast()
        if self.device is None:
            return trials.Trial(kernel, None).run(fast, plain)
        strict = dataclasses.replace(self, gives_way=False)
        on_device = self_check.SelfCheck(strict, jnp.dtype(dtype), self.device, GPU_SETTING)
        return trials.Trial(kernel, functools.partial(check, on_device)).run(fast, plain)

    def token_buckets(self, dtype: jnp.dtype) -> tuple[int, ...]:
        return *_TOKEN_BUCKETS, 12288, 16384

    def compiler_options(self, quantized: bool) -> dict[str, Any]:
        """Turns off XLA's own products and autotuning, unless they are to read 8-bit weights.

        Either way XLA records each program as a CUDA graph.
        """
        if quantized:
            return {}
        return {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}

    def scaled_method(self, layout: Layout, depth: int) -> PreparingMethod[CodedMatrix]:
        return ScaledLinearMethod(self, layout.code, layout.input_block, TiledMatrix)

    def input_block(self, layout: Layout, depth: int, dtype: jnp.dtype) -> int:
        """Returns the weights' own group, so that one sum has one scale of each."""
        has_cores = layout.code == "int8" or (layout.code == "fp8" and self.gpu.has_fp8)
        plain = not (layout.has_zeros or layout.act_order) and self.kernels != "pallas"
        in_steps = layout.group >= depth or layout.group % codes.STEP == depth % codes.STEP == 0
        return layout.group if has_cores and plain and in_steps else 0

    def add_and_norm(
        self, norm: Norm, x: Array, update: Array, scale: Array
    ) -> tuple[Array, Array]:
        return self._triton(
            "the residual and its norm",
            x.dtype,
            lambda check: fused_checks.add_and_norm(check, norm, update.shape[1:]),
            functools.partial(add_and_norm, self.gpu, norm, x, update, scale),
            functools.partial(super().add_and_norm, norm, x, update, scale),
        )

    def terms_of(self, update: Array) -> Array:
        if (source := terms.source_of(update)) is None:
            return update
        return self._triton(
            "split products",
            jnp.dtype(jnp.bfloat16),
            fused_checks.split_product,
            source,
            lambda: update,
        )

    def paged_attention(
        self, config: AttentionConfig, dtype: jnp.dtype, page_size: int, quantized: EightBit | None
    ) -> PagedAttention:
        kernel = GpuAttention(page_size, self.gpu, quantized, in_triton=self.kernels == "triton")
        if not kernel.in_triton:
            return kernel
        return self._triton(
            "paged attention",
            dtype,
            lambda check: self_check.paged_attention(check, config, kernel),
            lambda: kernel,
            functools.partial(super().paged_attention, config, dtype, page_size, quantized),
        )

    def position_and_write(
        self,
        config: AttentionConfig,
        norm: Norm,
        projected: Heads,
        kernel: PagedAttention,
        cache: KVPages,
        batch: ForwardBatch,
    ) -> tuple[Array, KVPages] | None:
        if not isinstance(kernel, GpuAttention) or (
            kernel.quantized == "fp8" and not self.gpu.has_fp8
        ):
            return None
        if config.rope.axes_apart:
            return None
        return self._triton(
            "RoPE and the cache's write",
            projected.q.dtype,
            lambda check: fused_checks.position_and_write(check, config, norm, kernel),
            lambda: heads.position_and_write(self.gpu, config, norm, projected, cache, batch),
            lambda: None,
        )

    def latent_prefill(
        self,
        config: AttentionConfig,
        projected: LatentHeads,
        up: UpKernel,
        kernel: PagedAttention,
        cache: KVPages,
        batch: ForwardBatch,
    ) -> tuple[Array, KVPages] | None:
        tokens = len(projected.key)
        if tokens < self.expanded_tokens or tokens % TOKEN_MULTIPLE:
            return None
        # With an 8-bit cache, a token's result would depend on where its prompt was cut.
        if not isinstance(kernel, GpuAttention) or kernel.quantized:
            return None
        return self._triton(
            "latent attention's prefill",
            projected.key.dtype,
            lambda check: fused_checks.latent_prefill(check, config, kernel),
            lambda: latent_prefill(config, projected, up, kernel, cache, batch),
            lambda: None,
        )

    def top_keys(
        self, top_k: int, queries: IndexQueries, lines: Lines, region: Region, batch: ForwardBatch
    ) -> Array:
        arguments = top_k, queries, lines, region, batch
        return self._triton(
            "the indexer",
            queries.q.dtype,
            lambda check: sparse_checks.top_keys(check, top_k, queries.q.shape[1], region),
            functools.partial(top_keys, self.gpu, *arguments),
            functools.partial(super().top_keys, *arguments),
        )

    def sparse_attention(
        self, config: AttentionConfig, q: Array, lines: Lines, addresses: Array, sinks: Array | None
    ) -> Array:
        arguments = config, q, lines, addresses, sinks
        return self._triton(
            "sparse attention",
            q.dtype,
            lambda check: sparse_checks.sparse_attention(check, config),
            functools.partial(sparse_attention, self.gpu, *arguments),
            functools.partial(super().sparse_attention, *arguments),
        )

    def sinkhorn(self, streams: Streams, logits: Array) -> Array:
        return self._triton(
            "Sinkhorn's iteration",
            logits.dtype,
            lambda check: fused_checks.sinkhorn(check, streams),
            functools.partial(sinkhorn, self.gpu, streams, logits),
            functools.partial(super().sinkhorn, streams, logits),
        )

    def paged_recurrence(
        self, config: DeltaNetConfig, dtype: jnp.dtype, page_size: int
    ) -> PagedRecurrence:
        return self._triton(
            "the gated delta rule",
            dtype,
            lambda check: self_check.paged_recurrence(check, config, GpuRecurrence(16, self.gpu)),
            lambda: GpuRecurrence(page_size, self.gpu),
            functools.partial(super().paged_recurrence, config, dtype, page_size),
        )

    def dense_attention(
        self,
        config: AttentionConfig,
        q: Array,
        k: Array,
        v: Array,
        sinks: Array | None,
        batch: DenseBatch,
    ) -> Array:
        if batch.trees is None:
            return flash_attention(config, q, k, v, sinks, batch, pallas=has_pallas())
        return self._triton(
            "attention over prefix trees",
            q.dtype,
            lambda check: self_check.dense_attention(check, config, trees=True),
            lambda: attend_with(GpuTreeAttention(self.gpu), config, q, k, v, sinks, batch),
            lambda: attend_with(None, config, q, k, v, sinks, batch),
        )

    def matmul(self, x: Array, kernel: Array, *, in_float32: bool = False) -> Array:
        if x.dtype == jnp.float32:
            return super().matmul(x, kernel)
        # cuBLAS accumulates in float32, and can write half the bytes.
        y = super().matmul(x, kernel) if in_float32 else x @ kernel
        if x.ndim == 2 and len(x) <= _SPLIT_TOKENS and products.splits(self.gpu, x, kernel) > 1:
            terms.remembered(
                y, functools.partial(products.split_matmul, self.gpu, x, kernel, y.dtype)
            )
        return y

    def gated_matmul(
        self, x: Array, matrices: ServingMatrix, activation: Activation, num_tokens: Array | None
    ) -> Array | None:
        if (both := products.matrices_of(matrices)) is None:
            return None
        if not isinstance(both, TiledMatrix) and len(x) > _SPLIT_TOKENS:
            return None
        is_small = not isinstance(both, TiledMatrix) and both.size <= _SMALL_MATRIX
        if not is_small and products.splits(self.gpu, x, both) > 1:  # It would leave the GPU idle.
            return None
        return self._triton(
            "gated products",
            x.dtype,
            lambda check: fused_checks.gated_matmul(
                check, activation, _sample(both, sides=2), _rows(x)
            ),
            lambda: products.matmul(self.gpu, x, both, x.dtype, activation),
            lambda: None,
        )

    def product_bytes(self, dtype: jnp.dtype) -> int:
        return dtype.itemsize

    def grouped_matmul(self, x: Array, kernels: Array, group_sizes: Array) -> Array:
        operands = x, kernels.astype(x.dtype), group_sizes.astype(jnp.int32)
        if self.kernels != "triton":
            from maxtext_vllm.backends.gpu.pallas.grouped_matmul import grouped_matmul

            return grouped_matmul(self.gpu, *operands)
        return self._triton(
            "grouped products",
            x.dtype,
            lambda check: self_check.grouped_matmul(check, *kernels.shape[1:], gradients=True),
            functools.partial(products.grouped_matmul, self.gpu, *operands),
            functools.partial(super().grouped_matmul, *operands),
        )

    def scaled_matmul(self, x: Array, matrix: ScaledMatrix, *, in_float32: bool = False) -> Array:
        dtype = jnp.dtype(jnp.float32) if in_float32 else x.dtype
        assert isinstance(matrix, TiledMatrix)
        sample = _sample(matrix, tiles=8 if products.splits(self.gpu, x, matrix) > 1 else 2)
        return self._triton(
            _QUANTIZED,
            x.dtype,
            lambda check: self_check.scaled_matmul(check, sample, _rows(x)),
            functools.partial(products.matmul, self.gpu, x, matrix, dtype),
            functools.partial(super().scaled_matmul, x, matrix),
        )

    def scaled_grouped_matmul(self, x: Array, matrices: ScaledMatrix, group_sizes: Array) -> Array:
        assert isinstance(matrices, TiledMatrix)
        rows = Rows(len(x), group_sizes.astype(jnp.int32))
        return self._triton(
            _QUANTIZED,
            x.dtype,
            lambda check: self_check.scaled_matmul(check, _sample(matrices)),
            functools.partial(products.by_group, self.gpu, x, matrices, rows),
            functools.partial(super().scaled_grouped_matmul, x, matrices, group_sizes),
        )

    def route(self, config: MoeConfig, logits: Array, bias: Array | None) -> Routing:
        return self._triton(
            "routing",
            logits.dtype,
            lambda check: fused_checks.route(check, config),
            lambda: routing.route(self.gpu, config, self.terms_of(logits), bias),
            functools.partial(super().route, config, logits, bias),
        )

    def mix_experts(
        self,
        config: MoeConfig,
        weights: ExpertWeights,
        routed: Routed,
        shard: ExpertShard,
        num_tokens: Array | None,
    ) -> Array:
        arguments = config, weights, routed, shard, num_tokens
        plain = functools.partial(super().mix_experts, *arguments)
        if (matrices := experts.readable(weights)) is None:
            return plain()
        samples = _sample(matrices[0]), _sample(matrices[1])
        small, tokens, held = config, len(routed.x), 4
        if tokens > experts.UNSORTED_TOKENS:
            if self.kernels == "auto" and not any(each.layout for each in samples):
                return plain()  # By Pallas's grouped products, which have been measured.
            small, held = dataclasses.replace(config, top_k=1), 16
            each = min(next_power_of_2(cdiv(routed.experts.size, shard.size)), 64)
            tokens = held * max(each, 4)  # So that its tiles are as tall.
        return self._triton(
            "experts",
            routed.x.dtype,
            lambda check: fused_checks.mix_experts(check, small, samples, tokens, held),
            functools.partial(experts.mix, self.gpu, *arguments),
            plain,
        )

    def lora_matmul(
        self, x: Array, products: Sequence[Array], stacks: LoraStacks, slots: Array
    ) -> Sequence[Array]:
        return self._triton(
            "LoRA",
            x.dtype,
            fused_checks.lora_matmul,
            functools.partial(lora.lora_matmul, self.gpu, x, products, stacks, slots),
            functools.partial(super().lora_matmul, x, products, stacks, slots),
        )

    def sort_by_group(self, groups: Array, count: int) -> tuple[Array, Array, Array]:
        return experts.sort_by_group(groups, count)

    def check_serving(
        self,
        layer: LayerConfig,
        kernel: PagedAttention | PagedRecurrence,
        method: FloatLinearMethod,
        dtype: jnp.dtype,
        device: jax.Device,
    ) -> None:
        if self.kernels == "triton":
            return
        check = self_check.SelfCheck(self, dtype, device, GPU_SETTING)
        if layer.softmax_attention:
            self_check.paged_kernel(check, layer, kernel)
        self_check.expert_products(check, layer)

    def check_layout(self, layout: Layout, dtype: jnp.dtype, device: jax.Device) -> None:
        """Tries the kernel now, so that the KV cache can leave room for decoding if it fails."""
        sample = Sample.like(layout, 1024, 256, tiles=8)
        check = functools.partial(self_check.scaled_matmul, sample=sample, rows=8)
        self._triton(_QUANTIZED, dtype, check, lambda: None, lambda: None)

    def check_training(self, layer: LayerConfig, dtype: jnp.dtype, device: jax.Device) -> None:
        check = self_check.SelfCheck(self, dtype, device, GPU_SETTING)
        self_check.dense_attention(check, layer.softmax_attention)
        if self.kernels != "triton":
            self_check.expert_products(check, layer, gradients=True)
