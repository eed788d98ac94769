"""Calls of every Triton kernel, with published models' sizes. They need only shapes.

`python -m tests.helpers.gpu_kernels CHIP` compiles them all, as for a trial of another JAX.
"""

import functools
import sys

import jax
import jax.numpy as jnp

from maxtext_vllm.backends.gpu.backend import GpuBackend
from maxtext_vllm.backends.paged import stored_dtype, token_shape
from maxtext_vllm.backends.recurrence import DeltaProjections, DeltaWeights
from maxtext_vllm.backends.sparse import Region
from maxtext_vllm.backends.xla.experts import ExpertShard, ExpertWeights, Routed
from maxtext_vllm.backends.xla.heads import Heads
from maxtext_vllm.backends.xla.latent import LatentHeads
from maxtext_vllm.backends.xla.sparse_attention import IndexQueries
from maxtext_vllm.lora.method import LoraStacks
from maxtext_vllm.model import architecture as arch
from maxtext_vllm.model.batch import DenseBatch, ForwardBatch, PrefixTrees
from maxtext_vllm.quant.base import ServingMatrix
from maxtext_vllm.quant.coded import Layout
from tests.helpers.deviceless import compile_for
from tests.helpers.sass import CHIPS, RecordingGpu

F32, F16, BF16 = map(jnp.dtype, ("float32", "float16", "bfloat16"))
NORM = arch.Norm(1e-6)
LAYOUTS = {
    "fp8 channels": Layout("fp8", 4096, F32),
    "fp8 blocks": Layout("fp8", 128, F32),
    "int8": Layout("int8", 4096, F32),
    "gptq": Layout("int4", 128, F16),
    "awq": Layout("int4", 128, F16, has_zeros=True),
    "int4 by 32": Layout("int4", 32, BF16),
    "mxfp4": Layout("fp4", 32, BF16),
    "fp8 by token": Layout("fp8", 4096, F32, input_block=4096),
    "fp8 by block": Layout("fp8", 128, F32, input_block=128),
    "int8 by token": Layout("int8", 4096, F32, input_block=4096),
}


def attention(heads, kv_heads, dim, rope=None, **options):
    return arch.AttentionConfig(heads, kv_heads, dim, rope or arch.Rope(1e4), dim**-0.5, **options)


ATTENTIONS = {
    "Llama": attention(32, 8, 128),
    "SmolLM2": attention(9, 3, 64),
    "Qwen 2.5": attention(28, 4, 128),
    "Gemma 2": attention(16, 8, 256, window=4096, soft_cap=50.0),
    "gpt-oss": attention(64, 8, 64, window=128, sinks=True),
    "DeepSeek": attention(128, 128, 192, latent=arch.Latent(1536, 512, 64, 128, NORM)),
    "a tower": attention(16, 16, 72, two_way=True),
}


def array(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype)


def integers(*shape):
    return array(jnp.int32, *shape)


def batch(tokens):
    return ForwardBatch(
        integers(tokens), integers(tokens), integers(9), integers(8), integers(8, 64)
    )


def pool(kernel, config, dtype):
    return jax.tree.map(
        lambda page: page.update(shape=(99, *page.shape)), kernel.page(config, dtype)
    )


def served(backend, layout, dtype, *shape):
    if layout and layout.input_block and not backend.input_block(layout, shape[-2], dtype):
        layout = Layout(layout.code, layout.group, layout.scale_dtype)
    method = backend.scaled_method(layout, shape[-2]) if layout else backend.linear_method(False)
    matrix = layout.abstract(shape) if layout else array(dtype, *shape)
    return ServingMatrix(jax.eval_shape(lambda each: method.prepare(each, 1), matrix), method)


def paged_attention(backend, name, dtype=BF16, quantized=None):
    config = ATTENTIONS[name]
    kernel = backend.paged_attention(config, dtype, 16, quantized)
    cache = pool(kernel, config, dtype)
    *_, parts, kv_heads, dim = cache.keys.shape
    q, k = (array(dtype, 128, heads, dim) for heads in (config.heads, kv_heads))
    sinks = array(F32, config.heads) if config.sinks else None
    yield (
        functools.partial(kernel, config),
        q,
        k,
        k if parts == 2 else None,
        sinks,
        cache,
        batch(128)._replace(last_visible=integers(128) if config.two_way else None),
    )


def latent_prefill(backend):
    config = ATTENTIONS["DeepSeek"]
    kernel = backend.paged_attention(config, BF16, 16, None)
    projected = LatentHeads(
        *(array(BF16, 1024, *each) for each in ((128, 128), (128, 64), (1, 576)))
    )

    def attend(projected, up, cache, batch):
        return backend.latent_prefill(config, projected, up, kernel, cache, batch)

    yield attend, projected, array(BF16, 512, 128, 256), pool(kernel, config, BF16), batch(1024)


def heads(backend):
    for rope, dim, quantized in (
        (arch.Rope(1e4, fraction=0.25), 256, None),
        (arch.Rope(1e4, interleaved=True), 80, "int8"),
        (None, 128, "fp8" if backend.gpu.has_fp8 else None),
    ):
        config = attention(16, 2, dim, rope, qk_norm=True)
        kernel = backend.paged_attention(config, BF16, 16, quantized)
        projected = Heads(*(array(BF16, 8, n, dim) for n in (16, 2, 2)), *[array(F32, dim)] * 2)

        def position(projected, cache, batch, config=config, kernel=kernel):
            return backend.position_and_write(config, NORM, projected, kernel, cache, batch)

        yield position, projected, pool(kernel, config, BF16), batch(8)
    yield (
        functools.partial(backend.add_and_norm, NORM),
        *[array(BF16, 8, 2880)] * 2,
        array(F32, 2880),
    )


SPARSE = {
    "DeepSeek V3.2": ATTENTIONS["DeepSeek"],
    "GLM 5.3": attention(8, 8, 256, latent=arch.Latent(1536, 512, 0, 256, NORM)),
    "DeepSeek V4": attention(
        64, 1, 512, sinks=True, compressed=arch.Compressed(1024, 8, 1024, 128)
    ),
    "Qwen 3.8": attention(24, 2, 256),
}


def sparse_attention(backend, name, dtype=BF16):
    config = SPARSE[name]
    sinks = array(F32, config.heads) if config.sinks else None
    for tokens in 8, 1024:
        q = array(dtype, tokens, config.heads, token_shape(config)[2])
        operands = q, array(stored_dtype(dtype), 9999, 64), integers(tokens, 2048), sinks
        yield functools.partial(backend.sparse_attention, config), *operands


def indexer(backend, heads, stride, dtype=BF16):
    region = Region(144, 128, 2, stride, 16, 16, 176)

    def choose(queries, lines, batch):
        return backend.top_keys(2048 // stride, queries, lines, region, batch)

    queries = IndexQueries(array(dtype, 128, heads, 128), array(F32, 128, heads))
    yield choose, queries, array(stored_dtype(dtype), 9999, 64), batch(128)


def sinkhorn(backend):
    streams = arch.Streams(4, "sinkhorn", 1e-6, 20)
    yield functools.partial(backend.sinkhorn, streams), array(F32, 8, 4, 4)


def recurrence(backend, dtype, by_row=False):
    config = arch.DeltaNetConfig(16, 32, 128, 128, 4, decays_by_row=by_row)
    decays = 32 * config.decays
    kernel = backend.paged_recurrence(config, dtype, 16)
    projections = DeltaProjections(array(dtype, 128, 12288), array(dtype, 128, 32 + decays))
    weights = DeltaWeights(array(dtype, 4, 8192), array(F32, 32), array(F32, decays))
    yield (
        functools.partial(kernel, config),
        projections,
        weights,
        pool(kernel, config, dtype),
        batch(128),
    )


def trees(backend, name, dtype=BF16):
    config = ATTENTIONS[name]
    kv_heads, width = (config.heads, 128) if config.latent else (config.kv_heads, config.head_dim)
    sizes = (config.heads, config.head_dim), (kv_heads, config.head_dim), (kv_heads, width)

    def loss(qkv, batch):
        return backend.dense_attention(config, *qkv, None, batch).astype(F32).sum()

    tokens = integers(1, 1024)
    operands = [array(dtype, 1, 1024, *each) for each in sizes]
    yield jax.grad(loss), operands, DenseBatch(tokens, trees=PrefixTrees(*[tokens] * 3))


def routing(backend):
    mlp = arch.MlpConfig(768, "silu")
    for config in (
        arch.MoeConfig(mlp, 128, 8),
        arch.MoeConfig(mlp, 256, 8, "sigmoid", groups=8, topk_group=4),
    ):
        bias = array(F32, 256) if config.selection_bias else None
        yield functools.partial(backend.route, config), array(F32, 8, config.experts), bias


def experts(backend, name, dtype=BF16):
    layout, side = LAYOUTS.get(name), 2880 if name == "mxfp4" else 1024
    activation = arch.ClampedSwiglu(1.7, 7.0) if name == "mxfp4" else "silu"
    config = arch.MoeConfig(arch.MlpConfig(side, activation), 32, 4)
    matrices = (served(backend, layout, dtype, 32, side, n * side) for n in (2, 1))
    weights = ExpertWeights(*matrices, (array(F32, 32, side),) * 2 if name == "mxfp4" else ())

    def mix(weights, routed, num_tokens):
        return backend.mix_experts(config, weights, routed, ExpertShard(0, 32), num_tokens)

    for tokens in 8, 256, 2048:
        routed = Routed(array(dtype, tokens, side), integers(tokens, 4), array(F32, tokens, 4))
        yield mix, weights, routed, integers()


def grouped_gradients(backend):
    def loss(operands, sizes):
        return backend.grouped_matmul(*operands, sizes).astype(F32).sum()

    yield (
        jax.value_and_grad(loss),
        (array(BF16, 4096, 2048), array(BF16, 8, 2048, 768)),
        integers(8),
    )


def quantized(backend, layout, dtype=BF16):
    matrix = served(backend, layout, dtype, 4096, 1536)
    for rows in 8, 2048:
        yield backend.scaled_matmul, array(dtype, rows, 4096), matrix.arrays


def lora(backend):
    widths = 4096, 1024, 1024
    a, b = [array(BF16, 4, 128, 4096)] * 3, [array(BF16, 4, 128, n) for n in widths]
    for rows in 8, 2048:
        products = [array(BF16, rows, n) for n in widths]
        stacks = LoraStacks(a, b, [integers(4)] * 3)
        yield backend.lora_matmul, array(BF16, rows, 4096), products, stacks, integers(rows)


CASES = {
    **{f"attention, {name}": (paged_attention, name) for name in ATTENTIONS},
    "attention, float32": (paged_attention, "Llama", F32),
    "attention, FP8": (paged_attention, "Llama", BF16, "fp8"),
    "attention, int8": (paged_attention, "Llama", F16, "int8"),
    "latent prefill": (latent_prefill,),
    "heads and norm": (heads,),
    "recurrence": (recurrence, BF16),
    "recurrence, float32": (recurrence, F32),
    "recurrence, by row": (recurrence, BF16, True),
    **{f"sparse attention, {name}": (sparse_attention, name) for name in SPARSE},
    "sparse attention, float32": (sparse_attention, "DeepSeek V3.2", F32),
    "indexer": (indexer, 64, 1),
    "indexer, pooled": (indexer, 4, 4, F32),
    "sinkhorn": (sinkhorn,),
    **{f"trees, {name}": (trees, name) for name in ("Llama", "Gemma 2", "DeepSeek")},
    "trees, float32": (trees, "SmolLM2", F32),
    "routing": (routing,),
    **{f"experts, {n}": (experts, n) for n in ("floats", "mxfp4", "awq", "fp8 by block")},
    "experts, float32": (experts, "floats", F32),
    "grouped gradients": (grouped_gradients,),
    **{f"product, {n}": (quantized, LAYOUTS[n]) for n in ("fp8 blocks", "int8 by token")},
    "product, act order": (quantized, Layout("int4", 128, F16, True, act_order=True), F16),
    "product, float32": (quantized, LAYOUTS["gptq"], F32),
    "lora": (lora,),
}


def compile_case(chip, case):
    """Compiles by Triton, and then by XLA. Returns the kernels."""
    gpu = RecordingGpu(*CHIPS[chip])
    calls, *arguments = CASES[case]
    for function, *operands in calls(
        GpuBackend(gpu=gpu, kernels="triton", gives_way=False), *arguments
    ):
        assert "triton_kernel_call" in compile_for(f"{chip}-1", function, *operands).as_text()
    return gpu.kernels


if __name__ == "__main__":
    for case in sys.argv[2:] or CASES:
        found = compile_case(sys.argv[1], case)
        print(case, [(kernel.compiled.name, *kernel.resources()) for kernel in found], flush=True)
