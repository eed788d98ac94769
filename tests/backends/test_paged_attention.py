import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maxtext_vllm.backends.cpu import library
from maxtext_vllm.backends.cpu.attention import CpuAttention
from maxtext_vllm.backends.gpu.attention import GpuAttention
from maxtext_vllm.backends.gpu.device import Gpu
from maxtext_vllm.backends.paged import quarantine, token_shape
from maxtext_vllm.backends.xla.attention import QuantizedXlaAttention, XlaAttention
from maxtext_vllm.model.architecture import AttentionConfig, Latent, Norm, Rope
from maxtext_vllm.runtime.batching import SequenceChunk
from tests.helpers.attention import by_definition, forward_batch
from tests.helpers.models import assert_close
from tests.helpers.runners import gpu

PLAIN = AttentionConfig(heads=6, kv_heads=2, head_dim=64, rope=Rope(1e4), query_scale=0.125)
FANCY = dataclasses.replace(
    PLAIN, heads=14, kv_heads=1, head_dim=80, window=8, soft_cap=2.0, sinks=True
)
ODD = dataclasses.replace(PLAIN, heads=2, head_dim=10, window=40)
CHUNKED = dataclasses.replace(PLAIN, chunk=12)
FANCY_128 = dataclasses.replace(FANCY, head_dim=128)
WIDE = dataclasses.replace(PLAIN, heads=4, head_dim=256, window=40, soft_cap=2.0)
LATENT = dataclasses.replace(
    PLAIN, heads=40, kv_heads=40, head_dim=24, latent=Latent(None, 48, 8, 16, Norm(1e-6))
)
TOKENS, SEQUENCES, WIDTH = 256, 3, 6


def nans(count, page):
    return np.full((count, *page.shape), -1, f"i{page.dtype.itemsize}").view(page.dtype)


@functools.cache
def compiled(kernel, config):
    return jax.jit(functools.partial(kernel, config))


def in_triton(page_size, quantized=None):
    return GpuAttention(page_size, gpu(), quantized, in_triton=True)


def slowly(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kernel", "config", "dtype", "tolerance"),
    [
        (CpuAttention(16), PLAIN, "float32", 1e-5),
        (CpuAttention(32), FANCY, "float32", 1e-5),
        (CpuAttention(16), ODD, "bfloat16", 2**-6),
        (XlaAttention(16, decode_rows=2, query_tile=16, key_tile=32), PLAIN, "float32", 1e-5),
        (XlaAttention(14, query_tile=8, key_tile=16), FANCY, "float32", 1e-5),
        (XlaAttention(16), ODD, "bfloat16", 2**-5),
        (CpuAttention(16, quantized="int8"), FANCY, "float32", 1e-5),
        (QuantizedXlaAttention(16), PLAIN, "float32", 1e-5),
        (XlaAttention(16), LATENT, "float32", 1e-5),
        (CpuAttention(16), CHUNKED, "float32", 1e-5),
        (XlaAttention(16, query_tile=8, key_tile=16), CHUNKED, "float32", 1e-5),
        (GpuAttention(16, gpu()), CHUNKED, "float32", 1e-5),
        (CpuAttention(16, quantized="fp8"), FANCY, "float32", 1e-5),
        (QuantizedXlaAttention(16, kind="fp8"), PLAIN, "float32", 1e-5),
        (GpuAttention(16, gpu(), quantized="fp8"), PLAIN, "float32", 1e-5),
        (GpuAttention(16, gpu()), PLAIN, "float32", 1e-5),
        (GpuAttention(32, gpu()), FANCY_128, "bfloat16", 2**-5),
        (GpuAttention(64, gpu()), PLAIN, "float16", 2**-8),
        (GpuAttention(14, gpu(), quantized="int8"), FANCY, "float32", 1e-5),
        (GpuAttention(16, gpu()), ODD, "float32", 1e-5),
        (GpuAttention(16, gpu()), WIDE, "bfloat16", 2**-5),
        (GpuAttention(16, gpu()), LATENT, "float32", 1e-5),
        (in_triton(32), FANCY_128, "bfloat16", 2**-5),
        slowly(in_triton(16), CHUNKED, "float32", 1e-5),
        slowly(in_triton(16, "fp8"), PLAIN, "float32", 1e-5),
        slowly(in_triton(64), PLAIN, "float16", 2**-8),
        slowly(in_triton(14, "int8"), FANCY, "float32", 1e-5),
        slowly(in_triton(16), ODD, "float32", 1e-5),
        slowly(in_triton(16), WIDE, "bfloat16", 2**-5),
        slowly(in_triton(16), LATENT, "float32", 1e-5),
    ],
)
@settings(max_examples=15)
@given(
    chunks=st.lists(
        st.tuples(st.integers(1, 40), st.integers(1, 40) | st.just(1)),
        min_size=1,
        max_size=SEQUENCES,
    ),
    seed=st.integers(0, 2**16),
)
def test_two_steps_over_a_pool_of_nans_equal_the_definition(
    kernel, config, dtype, tolerance, chunks, seed
):
    assert library.available()
    rng, dtype = np.random.default_rng(seed), jnp.dtype(dtype)
    sinks = rng.normal(size=config.heads).astype(np.float32) if config.sinks else None
    _, kv_heads, dim = token_shape(config)
    heads = config.heads, kv_heads, kv_heads
    whole = [[rng.normal(size=(sum(c), h, dim)).astype(dtype) for h in heads] for c in chunks]
    if config.latent:
        whole = [[q, k, k[..., : config.latent.kv_rank]] for q, k, _ in whole]
    held_as = kernel.page(config, dtype)[0].dtype
    for x in (x for _, *stored in whole for x in stored):  # Values that 8 bits hold exactly.
        largest = np.abs(x).max(-1, keepdims=True)
        if held_as == np.int8:
            x[...] = np.round(x / largest * 127) * largest / 127
        if held_as == np.uint8:
            x[...] = (x / largest * 448).astype(jnp.float8_e4m3fn).astype(dtype) * largest / 448
    tables = rng.permutation(SEQUENCES * WIDTH).reshape(SEQUENCES, WIDTH)
    pool = jax.tree.map(lambda page: nans(tables.size, page), kernel.page(config, dtype))
    for spans in [slice(0, a) for a, _ in chunks], [slice(a, a + b) for a, b in chunks]:
        runs = [
            SequenceChunk([0] * (s.stop - s.start), s.start, t)
            for s, t in zip(spans, tables, strict=False)
        ]
        flat = [
            np.concatenate([x[i][s] for x, s in zip(whole, spans, strict=True)]) for i in range(3)
        ]
        padded = [np.pad(x, ((0, TOKENS - len(x)), (0, 0), (0, 0))) for x in flat]
        if config.latent:
            padded[2] = None
        with jax.default_device(
            jax.devices("cpu" if isinstance(kernel, CpuAttention) else None)[0]
        ):
            mixed, pool = compiled(kernel, config)(
                *padded, sinks, pool, forward_batch(runs, TOKENS, SEQUENCES, WIDTH)
            )
        expected = np.concatenate(
            [by_definition(config, *x, sinks)[s] for x, s in zip(whole, spans, strict=True)]
        )
        assert_close(np.asarray(mixed, float)[: len(expected)], expected, tolerance)


@pytest.mark.parametrize(
    ("kernel", "config"),
    [
        (CpuAttention(16), PLAIN),
        (CpuAttention(16, quantized="int8"), dataclasses.replace(FANCY, window=None)),
        (XlaAttention(16, decode_rows=2, query_tile=16, key_tile=32), PLAIN),
        (XlaAttention(16), LATENT),
        (QuantizedXlaAttention(16), LATENT),
        (GpuAttention(16, gpu()), PLAIN),
        (GpuAttention(16, gpu()), LATENT),
        (GpuAttention(16, gpu(), quantized="int8"), LATENT),
        slowly(in_triton(16), PLAIN),
        slowly(in_triton(16, "int8"), dataclasses.replace(LATENT, heads=4, kv_heads=4)),
    ],
)
@settings(max_examples=10)
@given(
    position=st.integers(0, 39),
    in_value=st.booleans(),
    poison=st.sampled_from([np.nan, np.inf, -np.inf]),
)
def test_one_bad_number_fails_the_positions_from_its_own_on_and_no_other(
    kernel, config, position, in_value, poison
):
    assert library.available()
    rng = np.random.default_rng(0)
    _, kv_heads, dim = token_shape(config)
    q, k, v = (
        rng.normal(size=(TOKENS, h, dim)).astype("f") for h in (config.heads, *[kv_heads] * 2)
    )
    sinks = np.zeros(config.heads, "f") if config.sinks else None
    chunks = [SequenceChunk([0] * 40, 0, [0, 1, 2]), SequenceChunk([0] * 9, 0, [3])]
    batch = forward_batch(chunks, TOKENS, SEQUENCES, WIDTH)

    def attend():
        pool = jax.tree.map(lambda page: nans(18, page), kernel.page(config, q.dtype))
        with jax.default_device(
            jax.devices("cpu" if isinstance(kernel, CpuAttention) else None)[0]
        ):
            stored = quarantine(config, k, None if config.latent else v)
            return np.array(compiled(kernel, config)(q, *stored, sinks, pool, batch)[0])[:49]

    clean = attend()
    (v if in_value and not config.latent else k)[position, 0, 0] = poison
    poisoned = attend()
    assert np.isnan(poisoned[position:40]).any(axis=(1, 2)).all()
    poisoned[position:40] = clean[position:40]
    assert_close(poisoned, clean, 0)


@pytest.mark.parametrize(
    ("kernel", "config"),
    [
        (CpuAttention(16), PLAIN),
        (CpuAttention(16), ODD),
        (XlaAttention(14, query_tile=8, key_tile=16), FANCY),
        (GpuAttention(16, gpu()), PLAIN),
        slowly(GpuAttention(16, gpu()), FANCY),
        slowly(in_triton(16), PLAIN),
        slowly(in_triton(16), ODD),
    ],
)
@settings(max_examples=8)
@given(
    runs=st.lists(st.tuples(st.integers(1, 70), st.booleans()), min_size=1, max_size=4),
    hit=st.floats(0, 0.9),
    dtype=st.sampled_from(["float32", "float16"]),
)
def test_the_tokens_of_an_image_see_each_other(kernel, config, runs, hit, dtype):
    """The second step begins anywhere, within an image too, beside a short request for text."""
    dtype = jnp.dtype("float32" if isinstance(kernel, CpuAttention) else dtype)
    ends = np.minimum(np.cumsum([count for count, _ in runs]), TOKENS - 5)
    length, start = ends[-1], int(hit * ends[-1])
    run = np.searchsorted(ends, np.arange(length), "right")
    last = np.where(np.array([image for _, image in runs])[run], ends[run] - 1, np.arange(length))
    rng = np.random.default_rng(0)
    sinks = rng.normal(size=config.heads).astype(np.float32) if config.sinks else None
    heads = config.heads, config.kv_heads, config.kv_heads
    qkv = [rng.normal(size=(2 * TOKENS, h, config.head_dim)).astype(dtype) for h in heads]
    pool = jax.tree.map(lambda page: nans(20, page), kernel.page(config, dtype))
    for first in 0, start:
        chunks = [SequenceChunk([0] * (length - first), first, [*range(19)])]
        batch = forward_batch([*chunks, SequenceChunk([0] * 5, 0, [19])], TOKENS, SEQUENCES, 19)
        visible = batch.positions.copy()
        visible[: length - first] = last[first:]
        given = [x[first : first + TOKENS] for x in qkv]
        with jax.default_device(
            jax.devices("cpu" if isinstance(kernel, CpuAttention) else None)[0]
        ):
            batch = batch._replace(last_visible=visible)
            mixed, pool = compiled(kernel, config)(*given, sinks, pool, batch)
        image = by_definition(config, *(x[:length] for x in qkv), sinks, last)[first:]
        text = by_definition(config, *(x[length : length + 5] for x in qkv), sinks)
        expected = np.concatenate([image, text])
        assert_close(mixed[: len(expected)], expected, 1e-5 if dtype == "float32" else 2**-8)


@pytest.mark.parametrize("quantized", [None, "int8"])
@pytest.mark.parametrize("heads", [2, 6])
@settings(max_examples=15)
@given(
    samples=st.lists(st.tuples(st.integers(0, 4), st.integers(1, 30)), min_size=2, max_size=7),
    seed=st.integers(0, 2**16),
)
def test_sharing_pages_changes_no_bit_of_a_decode_step(heads, quantized, samples, seed):
    """Each sample has so many of the prompt's pages, then so many tokens of its own."""
    assert library.available()
    rng, kernel = np.random.default_rng(seed), CpuAttention(16, quantized)
    config = dataclasses.replace(PLAIN, heads=heads)
    pages = kernel.page(config, jnp.dtype("float32"))
    pool = jax.tree.map(
        lambda page: rng.uniform(-2, 2, (18, *page.shape)).astype(page.dtype), pages
    )
    qkv = [rng.normal(size=(8, h, 64)).astype(np.float32) for h in (heads, 2, 2)]
    runs = [
        SequenceChunk([0], 16 * shared + own, [*range(shared), 4 + 2 * i, 5 + 2 * i])
        for i, (shared, own) in enumerate(samples)
    ]

    def attend(runs, first):
        with jax.default_device(jax.devices("cpu")[0]):
            rows = [np.roll(x, -first, axis=0) for x in qkv]
            mixed, _ = compiled(kernel, config)(*rows, None, pool, forward_batch(runs, 8, 8, WIDTH))
        return np.asarray(mixed)[: len(runs)]

    alone = [attend([run], index)[0] for index, run in enumerate(runs)]
    np.testing.assert_array_equal(attend(runs, 0), alone)


def test_the_cpu_kernel_refuses_a_page_outside_the_pool():
    assert library.available()
    kernel = CpuAttention(16)
    q, k = np.zeros((TOKENS, 6, 64), np.float32), np.zeros((TOKENS, 2, 64), np.float32)
    pool = jax.tree.map(lambda page: nans(18, page), kernel.page(PLAIN, q.dtype))
    batch = forward_batch([SequenceChunk([0], 0, [18])], TOKENS, SEQUENCES, WIDTH)
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(Exception, match="outside"):
        jax.block_until_ready(compiled(kernel, PLAIN)(q, k, k, None, pool, batch))


@pytest.mark.parametrize(("config", "dtype"), [(PLAIN, "float32"), (FANCY_128, "bfloat16")])
def test_the_pallas_kernel_lowers_for_cuda(config, dtype):
    kernel, dtype = GpuAttention(16, Gpu()), jnp.dtype(dtype)
    q, k = (np.zeros((TOKENS, h, config.head_dim), dtype) for h in (config.heads, config.kv_heads))
    pool = jax.tree.map(lambda page: nans(18, page), kernel.page(config, dtype))
    sinks = np.zeros(config.heads, np.float32) if config.sinks else None
    device = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", None, "cuda")
    with jax.sharding.use_abstract_mesh(
        jax.sharding.AbstractMesh((1,), ("x",), abstract_device=device)
    ):
        traced = compiled(kernel, config).trace(
            q, k, k, sinks, pool, forward_batch([], TOKENS, SEQUENCES, WIDTH)
        )
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    calls = re.findall(r'custom_call @(\S*triton\S*)\(.*?name = "(\w+)"', text)
    assert {name for _, name in calls} == {"paged_attention_kernel", "merge_kernel"}
    assert "stablehlo.while" not in text and "stablehlo.dot_general" not in text
