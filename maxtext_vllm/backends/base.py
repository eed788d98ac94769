"""The plain XLA back end, which the others specialise."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from maxtext_vllm.backends.flash import attend_with
from maxtext_vllm.backends.paged import KVPages, PagedAttention
from maxtext_vllm.backends.recurrence import PagedRecurrence
from maxtext_vllm.backends.sparse import Lines, Region, SparsePages
from maxtext_vllm.backends.tree_attention import TreeKernel
from maxtext_vllm.backends.xla import experts, matmul
from maxtext_vllm.backends.xla.attention import (
    ACCELERATOR_TILES,
    QuantizedXlaAttention,
    XlaAttention,
)
from maxtext_vllm.backends.xla.dense_attention import dense_attention
from maxtext_vllm.backends.xla.elementwise import rms_norm, sum_of_terms
from maxtext_vllm.backends.xla.heads import Heads
from maxtext_vllm.backends.xla.latent import LatentHeads, UpKernel
from maxtext_vllm.backends.xla.recurrence import XlaRecurrence
from maxtext_vllm.backends.xla.sparse_attention import IndexQueries, sparse_attention, top_keys
from maxtext_vllm.backends.xla.streams import (
    Hidden,
    StreamWeights,
    Write,
    read_streams,
    sinkhorn,
    write_streams,
)
from maxtext_vllm.errors import ConfigError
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
from maxtext_vllm.quant.int8 import Int8LinearMethod
from maxtext_vllm.quant.scaled import ScaledLinearMethod, ScaledMatrix
from maxtext_vllm.quant.unquantized import UnquantizedLinearMethod

# Set to "xla", each gives its devices this back end.
GPU_SETTING = "MAXTEXT_VLLM_GPU_ATTENTION"
TPU_SETTING = "MAXTEXT_VLLM_TPU_ATTENTION"

_POWERS_OF_2 = tuple(2**n for n in range(14))


@dataclasses.dataclass(frozen=True)
class Backend:
    """Serves and trains on any device. Back ends are hashable: they key compiled programs."""

    platform: str = "cpu"

    name: ClassVar[str] = "XLA"
    matmul_name: ClassVar[str] = "XLA"
    sparse_name: ClassVar[str] = "XLA"
    replays_graphs: ClassVar[bool] = False  # Whether XLA records a program as a CUDA graph.
    splits_latent_kernel: ClassVar[bool] = False  # Whether it is served as an `UpByHead`.
    fused_residual_tokens: ClassVar[int] = 0  # Steps of up to so many use `add_and_norm`.

    @property
    def fuses_step(self) -> bool:
        """Returns whether a step is three programs: the layers, the head and the sampler.

        Otherwise the host calls a program for every few layers, and for each stage of sampling.
        """
        return self.platform != "cpu"

    @property
    def decodes_matrices(self) -> bool:
        """Returns whether a quantized product may need a decoded copy."""
        return True

    @property
    def reshapes_freely(self) -> bool:
        """Returns whether an array can be seen in another shape with no copy. A TPU's are tiled."""
        return self.platform != "tpu"

    def token_buckets(self, dtype: jnp.dtype) -> tuple[int, ...]:
        """Returns the token counts that a forward pass is padded to."""
        if self.platform != "cpu":
            return _POWERS_OF_2[3:]
        # XLA's one-row 16-bit product is several times slower than its two-row.
        return _POWERS_OF_2[0 if dtype == jnp.float32 else 1 : 10]

    def row_buckets(self, dtype: jnp.dtype) -> tuple[int, ...]:
        """Returns the row counts that logits are padded to."""
        if self.platform != "cpu":
            return 8, 64, 256, 512, 1024
        return self.token_buckets(dtype)[0], 4, 16, 32

    def page_size(self, max_length: int, max_sequences: int) -> int:
        return 16

    def compiler_options(self, quantized: bool) -> dict[str, Any]:
        return {}

    def sampler_options(self) -> dict[str, Any]:
        """Returns XLA's options for the sampler's program."""
        return {}

    def linear_method(self, int8: bool, rounds_input: bool = False) -> FloatLinearMethod:
        """With `rounds_input`, an int8 head may multiply in integers, where that is faster."""
        return Int8LinearMethod(self) if int8 else UnquantizedLinearMethod(self)

    def tower_method(self) -> FloatLinearMethod:
        """Returns the method for a tower, whose passes are long. It may round inputs to 16 bits."""
        return self.linear_method(False)

    def scaled_method(self, layout: Layout, depth: int) -> PreparingMethod[CodedMatrix]:
        return ScaledLinearMethod(self, layout.code, layout.input_block)

    def input_block(self, layout: Layout, depth: int, dtype: jnp.dtype) -> int:
        """Returns the `input_block` with which 8-bit activations are faster here, or else 0.

        `layout` and `depth` are those of one shard.
        """
        return 0

    def add_and_norm(
        self, norm: Norm, x: Array, update: Array, scale: Array
    ) -> tuple[Array, Array]:
        """Returns `x + update`, and its RMS norm. `update` is what `terms_of` gave."""
        total = x + (sum_of_terms(update, x.dtype) if update.ndim > x.ndim else update)
        return total, rms_norm(norm, total, scale)

    def terms_of(self, update: Array) -> Array:
        """Returns `update`, or else `[tokens, terms, embed]` if its sum can be left to the norm."""
        return update

    def paged_attention(
        self, config: AttentionConfig, dtype: jnp.dtype, page_size: int, quantized: EightBit | None
    ) -> PagedAttention:
        tiles = () if self.platform == "cpu" else ACCELERATOR_TILES
        plain = XlaAttention(page_size, *tiles)
        if quantized:
            return QuantizedXlaAttention(**dataclasses.asdict(plain), kind=quantized)
        return plain

    def sparse_pages(self, page_size: int, quantized: EightBit | None) -> SparsePages:
        if quantized:
            raise ConfigError(
                "An 8-bit KV cache is not implemented for a model with sparse or compressed "
                "attention. Drop --kv-cache-dtype (in MaxText's keys, quantize_kvcache)."
            )
        return SparsePages(self.sparse_name, page_size, line=64 if self.reshapes_freely else 128)

    def top_keys(
        self, top_k: int, queries: IndexQueries, lines: Lines, region: Region, batch: ForwardBatch
    ) -> Array:
        """Returns the indices of each token's best keys in any order, and then -1s."""
        return top_keys(top_k, queries, lines, region, batch)

    def sparse_attention(
        self, config: AttentionConfig, q: Array, lines: Lines, addresses: Array, sinks: Array | None
    ) -> Array:
        """Attends to the cached vectors at each query's own addresses."""
        return sparse_attention(config, q, lines, addresses, sinks)

    def read_streams(
        self, streams: Streams, norm_epsilon: float, hidden: Hidden, weights: StreamWeights
    ) -> tuple[Array, Array]:
        """Returns a branch's input and its hyper-connection's logits, in serving."""
        return read_streams(streams, norm_epsilon, hidden, weights)

    def write_streams(self, hidden: Hidden, output: Array, write: Write) -> Hidden:
        """Returns the residual streams with a branch's output in them, in serving."""
        return write_streams(hidden, output, write)

    def sinkhorn(self, streams: Streams, logits: Array) -> Array:
        """Returns the matrices that mix each token's residual streams, in serving."""
        return sinkhorn(streams, logits)

    def position_and_write(
        self,
        config: AttentionConfig,
        norm: Norm,
        projected: Heads,
        kernel: PagedAttention,
        cache: KVPages,
        batch: ForwardBatch,
    ) -> tuple[Array, KVPages] | None:
        """Returns the `positioned` queries, and the kernel's cache with the keys and values in it.

        With None, the plain `positioned` runs, and the kernel writes for itself.
        """
        return None

    def latent_prefill(
        self,
        config: AttentionConfig,
        heads: LatentHeads,
        up: UpKernel,
        kernel: PagedAttention,
        cache: KVPages,
        batch: ForwardBatch,
    ) -> tuple[Array, KVPages] | None:
        """Returns latent attention's output and the new cache, if the expanded form is faster.

        With None, the kernel attends in the absorbed form.
        """
        return None

    def paged_recurrence(
        self, config: DeltaNetConfig, dtype: jnp.dtype, page_size: int
    ) -> PagedRecurrence:
        return XlaRecurrence(page_size)

    def dense_attention(
        self,
        config: AttentionConfig,
        q: Array,
        k: Array,
        v: Array,
        sinks: Array | None,
        batch: DenseBatch,
    ) -> Array:
        """Attends over whole sequences. It must be differentiable."""
        if batch.trees is not None:  # Packed rows are too long for a square of scores.
            return attend_with(self.tree_kernel(), config, q, k, v, sinks, batch)
        return dense_attention(config, q, k, v, sinks, batch)

    def tree_kernel(self) -> TreeKernel | None:
        return None

    def matmul(self, x: Array, kernel: Array, *, in_float32: bool = False) -> Array:
        return matmul.matmul(x, kernel)

    def gated_matmul(
        self, x: Array, matrices: ServingMatrix, activation: Activation, num_tokens: Array | None
    ) -> Array | None:
        """Returns `gated` of two fused matrices' products. With None, those are taken in turn."""
        return None

    def product_bytes(self, dtype: jnp.dtype) -> int:
        """Returns the size in bytes of each number that `matmul` gives."""
        return 4

    def grouped_matmul(self, x: Array, kernels: Array, group_sizes: Array) -> Array:
        """Multiplies each group of rows by its own kernel. In training it is differentiated."""
        return matmul.grouped_matmul(x, kernels, group_sizes)

    def scaled_matmul(self, x: Array, matrix: ScaledMatrix, *, in_float32: bool = False) -> Array:
        return matmul.scaled_matmul(x, matrix)

    def scaled_grouped_matmul(self, x: Array, matrices: ScaledMatrix, group_sizes: Array) -> Array:
        return matmul.grouped_matmul(x, matrices, group_sizes)

    def route(self, config: MoeConfig, logits: Array, bias: Array | None) -> experts.Routing:
        """Picks and weighs each token's experts, in serving."""
        return experts.route(config, logits, bias)

    def mix_experts(
        self,
        config: MoeConfig,
        weights: experts.ExpertWeights,
        routed: experts.Routed,
        shard: experts.ExpertShard,
        num_tokens: Array | None,
    ) -> Array:
        """Returns the weighted sum of each token's experts. In training it is differentiated."""
        return experts.mix(self, config, weights, routed, shard, num_tokens)

    def lora_matmul(
        self, x: Array, products: Sequence[Array], stacks: LoraStacks, slots: Array
    ) -> Sequence[Array]:
        """Returns each of `x`'s products, with the update of each row's adapter added."""
        return matmul.lora_matmul(x, products, stacks, slots)

    def sort_by_group(self, groups: Array, count: int) -> tuple[Array, Array, Array]:
        """Returns the order that sorts rows by group, each row's place in it, and group sizes.

        A row whose group is `count` comes last, and is not counted.
        """
        order = jnp.argsort(groups)
        return order, jnp.argsort(order), jnp.bincount(groups, length=count + 1)[:-1]

    def empty(self, shape: tuple[int, ...], dtype: jnp.dtype) -> Array:
        """Returns an array for the KV cache, which may hold anything."""
        return jax.lax.empty(shape, dtype)

    def weights_loaded(self, arrays: list[Array]) -> None:
        """Lets a back end tune the memory that holds newly loaded weights."""

    def check_serving(
        self,
        layer: LayerConfig,
        kernel: PagedAttention | PagedRecurrence,
        method: FloatLinearMethod,
        dtype: jnp.dtype,
        device: jax.Device,
    ) -> None:
        """Raises unless the kernels for this layer agree with their plain twins on the device."""

    def check_layout(self, layout: Layout, dtype: jnp.dtype, device: jax.Device) -> None:
        """Raises unless products with matrices in this layout agree with their plain twins."""

    def check_training(self, layer: LayerConfig, dtype: jnp.dtype, device: jax.Device) -> None:
        """Raises unless this layer's training kernels agree with their plain twins."""

    def check_trees(self, layer: LayerConfig, dtype: jnp.dtype, device: jax.Device) -> None:
        """Raises unless this layer's attention over prefix trees agrees with its plain twin."""
