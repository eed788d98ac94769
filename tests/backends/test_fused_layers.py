"""The fused kernels against their plain twins. With no GPU here, its kernels are interpreted."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maxtext_vllm.backends.base import Backend
from maxtext_vllm.backends.cpu import library
from maxtext_vllm.backends.cpu.backend import CpuBackend
from maxtext_vllm.backends.gpu.backend import GpuBackend
from maxtext_vllm.backends.gpu.kernels.rounding import rounded_input
from maxtext_vllm.backends.paged import quarantine, stack_parts, write_tokens
from maxtext_vllm.backends.self_check import random_matrix
from maxtext_vllm.backends.xla.elementwise import gated
from maxtext_vllm.backends.xla.experts import ExpertShard, ExpertWeights, Routed
from maxtext_vllm.backends.xla.heads import Heads, positioned
from maxtext_vllm.model.architecture import (
    AttentionConfig,
    ClampedSwiglu,
    MlpConfig,
    MoeConfig,
    Norm,
    QueryTemperature,
    Rope,
    YarnScaling,
)
from maxtext_vllm.quant import eight_bit
from maxtext_vllm.quant.base import ServingMatrix
from maxtext_vllm.quant.coded import Layout
from maxtext_vllm.runtime.batching import SequenceChunk
from tests.helpers.attention import forward_batch
from tests.helpers.models import assert_close
from tests.helpers.runners import gpu

GPU = GpuBackend(gpu=gpu(), kernels="triton", gives_way=False)
CPU = CpuBackend()
PLAIN = Backend()
F32 = jnp.dtype("float32")
SEEDS = st.integers(0, 2**16)


@pytest.mark.parametrize(("size", "dtype"), [(70, "float32"), (1024, "bfloat16")])
def test_the_residual_and_its_norm(size, dtype):
    rng = np.random.default_rng(0)
    x, update = rng.normal(size=(2, 5, size)).astype(jnp.dtype(dtype))
    arguments = Norm(1e-2, offset=1.0), x, update, rng.normal(size=size).astype(np.float32)
    (total, normed), expected = (each.add_and_norm(*arguments) for each in (GPU, PLAIN))
    np.testing.assert_array_equal(total, expected[0])
    np.testing.assert_allclose(*np.float32([normed, expected[1]]), rtol=4 * jnp.finfo(dtype).eps)


def attention(rope, dim=16, **options):
    return AttentionConfig(6, 3, dim, rope, 1.0, **options)


YARN = YarnScaling(4.0, 32, 32.0, 1.0, truncate=True, amplitude=1.2)
HEADS = {
    "plain": (attention(Rope(1e4), 256), None),
    "normed, gated and part turned": (
        attention(Rope(1e4, fraction=0.25), 48, qk_norm=True, output_gate=True),
        None,
    ),
    "interleaved": (attention(Rope(1e4, scaling=YARN, interleaved=True), 10, unit_qk=True), None),
    "not turned": (attention(Rope(1e4, fraction=0), temperature=QueryTemperature(0.1, 4)), "int8"),
    "values from keys": (
        attention(Rope(1e4), qk_norm=True, unit_values=True, values_from_keys=True),
        "fp8",
    ),
}


@functools.cache
def positioning(name):
    config, quantized = HEADS[name]
    kernel = GPU.paged_attention(config, F32, 4, quantized)
    norm = Norm(1e-3, offset=0.5)

    def both(heads, cache, batch):
        if config.values_from_keys:
            heads = heads._replace(v=heads.k)
        q, k, v, *_ = positioned(config, norm, heads, batch.positions)
        tokens = kernel._encode(stack_parts(*quarantine(config, k, v)))
        plain = q, write_tokens(cache, tokens, batch, 4)
        return GPU.position_and_write(config, norm, heads, kernel, cache, batch), plain

    return jax.jit(both), kernel.page(config, F32)


@pytest.mark.parametrize("name", HEADS)
@settings(max_examples=4)
@given(seed=SEEDS, poison=st.sampled_from([0.0, np.nan, np.inf]), in_value=st.booleans())
def test_norms_rope_and_the_write(name, seed, poison, in_value):
    config, quantized = HEADS[name]
    rng, dim = np.random.default_rng(seed), config.head_dim
    both, page = positioning(name)
    q = rng.normal(size=(8, 6, dim * (1 + config.output_gate))).astype("f")
    k, v = rng.normal(size=(2, 8, 3, dim)).astype("f")
    (v if in_value else k)[2, 1, 3] = poison
    scales = rng.normal(size=(2 * config.qk_norm, dim)).astype("f")
    cache = jax.tree.map(lambda like: np.full((7, *like.shape), 3, like.dtype), page)
    chunks = [SequenceChunk([0] * 4, 6, [5, 0, 2]), SequenceChunk([0] * 2, 0, [6])]
    (ours, written), (plain, expected) = both(
        Heads(q, k, v, *scales), cache, forward_batch(chunks, 8, 3, 3)
    )
    assert_close(ours[:6], plain[:6], 1e-5)
    if quantized:
        written, expected = (
            eight_bit.numbers(c.keys) * c.scales[..., None] for c in (written, expected)
        )
    else:
        written, expected = written.keys, expected.keys
    np.testing.assert_allclose(written, expected, atol=1e-5, rtol=1e-5)


def moe(experts=6, top_k=2, activation="silu", bias=False, **options):
    return MoeConfig(MlpConfig(40, activation, bias), experts, top_k, **options)


ROUTERS = {
    "softmax": moe(128, 8),
    "unnormalized": moe(60, 3, normalize=False, scale=2.5, bias=True),
    "groups": moe(30, 4, normalize=False, groups=6, topk_group=2),
    "sigmoid in groups": moe(24, 5, scoring="sigmoid", groups=4, topk_group=3, scale=2.5),
    "square roots": moe(12, 3, scoring="sqrtsoftplus", scale=1.5),
    "one": moe(16, 1, scoring="sigmoid", normalize=False, apply_router_weight_on_input=True),
}


@functools.cache
def router(backend, name):
    return jax.jit(functools.partial(backend.route, ROUTERS[name]))


@pytest.mark.parametrize("name", ROUTERS)
@settings(max_examples=4)
@given(seed=SEEDS)
def test_routing_with_ties_and_bad_numbers(name, seed):
    config, rng = ROUTERS[name], np.random.default_rng(seed)
    logits = rng.normal(size=(6, config.experts)).astype("f")
    logits[1], logits[2] = logits[1].round() + 0.5, 1
    logits[3], logits[4, ::2], logits[5] = np.nan, np.nan, -np.inf
    has_bias = config.selection_bias or config.expert.bias
    bias = rng.normal(size=config.experts).astype("f") if has_bias else None
    ours, plain = (jax.device_get(router(each, name)(logits, bias)) for each in (GPU, PLAIN))
    np.testing.assert_array_equal(ours.experts[:3], plain.experts[:3])
    assert_close(ours.weights[:3], plain.weights[:3], 1e-6)
    assert np.isnan(ours.weights[3:5]).any(axis=1).all()
    for chosen in ours.experts:
        assert len(set(chosen) & set(range(config.experts))) == config.top_k


MIXTURES = {
    "silu": (moe(), None),
    "clamped, unshifted": (moe(activation=ClampedSwiglu(1.0, 1.0, shift=0.0)), None),
    "clamped": (moe(top_k=3, activation=ClampedSwiglu(1.7, 1.0), bias=True), Layout("fp4", 8, F32)),
    "gelu": (moe(activation="gelu"), Layout("int4", 40, F32, has_zeros=True)),
    "tanh": (moe(top_k=1, activation="gelu_tanh", apply_router_weight_on_input=True), None),
    "relu in 8 bits": (moe(activation="relu"), Layout("int8", 40, F32, input_block=40)),
}


def served(backend, layout, matrix):
    method = backend.scaled_method(layout, 40) if layout else backend.linear_method(int8=False)
    return ServingMatrix(method.prepare(matrix, 1), method)


def matrix_of(layout, rng, *shape):
    if layout:
        return random_matrix(layout, shape, rng.integers(99))
    return rng.normal(size=shape).astype("f")


@functools.cache
def mixture(backend, name):
    config, layout = MIXTURES[name]

    def mix(matrices, biases, routed, first, num_tokens):
        weights = ExpertWeights(*(served(backend, layout, each) for each in matrices), biases)
        return backend.mix_experts(config, weights, routed, ExpertShard(first, 3), num_tokens)

    return jax.jit(mix)


@pytest.mark.parametrize("tokens", [6, 45], ids=["unsorted", "sorted"])
@pytest.mark.parametrize("name", MIXTURES)
@settings(max_examples=3)
@given(seed=SEEDS, first=st.sampled_from([3, 0]), padding=st.integers(0, 6))
def test_a_shard_of_experts(name, tokens, seed, first, padding):
    (config, layout), rng = MIXTURES[name], np.random.default_rng(seed)
    matrices = matrix_of(layout, rng, 3, 40, 80), matrix_of(layout, rng, 3, 40, 40)
    biases = tuple(rng.normal(size=(2 * config.expert.bias, 3, 40)).astype("f"))
    experts = rng.permuted(np.tile(np.arange(6), (tokens, 1)), axis=1)[:, : config.top_k]
    x = rng.normal(size=(tokens, 40)).astype("f") / 6
    x[tokens - padding :] = np.nan
    routed = Routed(x, experts.astype(np.int32), rng.uniform(size=experts.shape).astype("f"))
    arguments = matrices, biases, routed, first, tokens - padding
    assert_close(*(mixture(each, name)(*arguments) for each in (GPU, PLAIN)), 2e-5)


@pytest.mark.parametrize("layout", [None, Layout("int4", 8, F32)])
def test_a_gate_and_its_partner_in_one_product(layout):
    rng = np.random.default_rng(0)
    x, matrix = rng.normal(size=(9, 40)).astype("f") / 6, matrix_of(layout, rng, 40, 140)
    found = GPU.gated_matmul(x, served(GPU, layout, matrix), "silu", None)
    expected = gated("silu", *np.split(x @ (matrix.decode() if layout else matrix), 2, axis=1))
    assert_close(found, expected, 1e-5)


def test_a_float_matrix_stays_with_cublas_for_many_rows():
    x, matrix = (jax.ShapeDtypeStruct((rows, 4096), jnp.bfloat16) for rows in (64, 4096))
    backend = dataclasses.replace(GPU, kernels="auto")
    assert backend.gated_matmul(x, served(backend, None, matrix), "silu", None) is None


def test_the_norm_adds_the_terms_of_a_split_product():
    rng = np.random.default_rng(0)
    x, hidden, matrix = (
        rng.normal(size=s).astype(jnp.bfloat16) for s in ((5, 40), (5, 900), (900, 40))
    )

    def layer(backend, x, hidden, matrix):
        update = backend.terms_of(backend.matmul(hidden / 32, matrix).astype(x.dtype))
        return update, *backend.add_and_norm(Norm(1e-6), x, update, np.ones(40, "f"))

    (terms, *ours), (_, *plain) = (
        jax.jit(layer, static_argnums=0)(each, x, hidden, matrix) for each in (GPU, PLAIN)
    )
    assert terms.ndim == 3 and terms.shape[1] > 1
    assert_close(np.float32(ours), np.float32(plain), 2**-5)


@pytest.mark.parametrize("code", ["fp8", "int8"])
@pytest.mark.parametrize(
    ("rows", "depth", "block"), [(1, 3000, 3000), (40, 3000, 3000), (5, 384, 128)]
)
def test_an_input_is_rounded_as_by_its_twin(code, rows, depth, block):
    x = np.random.default_rng(0).normal(size=(rows, depth)).astype(np.float32)
    x[1:2], x[2:3, 200], x[3:4, 5] = 0, np.inf, np.nan
    ours, plain = (
        eight_bit.numbers(codes) * np.repeat(scales, block, axis=1)
        for codes, scales in (
            rounded_input(GPU.gpu, jnp.asarray(x), code, block),
            eight_bit.rounded_input(x, code, block),
        )
    )
    np.testing.assert_allclose(ours, plain, rtol=1e-6)


@pytest.fixture
def on_cpu():
    assert library.available()
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.parametrize("size", [7, 70, 576])
def test_the_cpus_residual_and_norm(size, on_cpu):
    rng = np.random.default_rng(0)
    x, update = rng.normal(size=(2, 37, size)).astype("f")
    arguments = Norm(1e-2, offset=1.0), x, update, rng.normal(size=size).astype("f")
    (total, normed), expected = (each.add_and_norm(*arguments) for each in (CPU, PLAIN))
    np.testing.assert_array_equal(total, expected[0])
    np.testing.assert_allclose(normed, expected[1], rtol=1e-6)


@pytest.mark.parametrize("name", ["plain", "normed, gated and part turned", "interleaved"])
@pytest.mark.parametrize("start", [6, 1_000_000])
def test_the_cpus_norms_rope_and_write(name, start, on_cpu):
    config, rng = dataclasses.replace(HEADS[name][0], unit_qk=False), np.random.default_rng(0)
    norm, kernel, dim = (
        Norm(1e-3, offset=0.5),
        CPU.paged_attention(config, F32, 16, None),
        config.head_dim,
    )
    q = rng.normal(size=(32, 6, dim * (1 + config.output_gate))).astype("f")
    k, v = rng.normal(size=(2, 32, 3, dim)).astype("f")
    k[2, 1, 3], v[4, 0, 1] = np.inf, np.nan
    heads = Heads(q, k, v, *rng.normal(size=(2 * config.qk_norm, dim)).astype("f"))
    cache = jax.tree.map(lambda like: np.full((4, *like.shape), 3, "f"), kernel.page(config, F32))
    pages = [0] * (start // 16) + [3, 1]
    batch = forward_batch(
        [SequenceChunk([0] * 20, start, pages), SequenceChunk([0] * 2, 0, [2])], 32, 3, len(pages)
    )
    ours, written = CPU.position_and_write(config, norm, heads, kernel, cache, batch)
    q, k, v, *_ = positioned(config, norm, heads, batch.positions)
    near = batch._replace(
        seq_lens=batch.seq_lens % 16 + np.int32([16, 0, 0]),
        block_tables=np.int32([[3, 1], [2, 0], [0, 0]]),
    )
    _, expected = kernel(config, q, *quarantine(config, k, v), None, cache, near)
    assert_close(ours[:22], q[:22], 1e-5)
    for found, wanted in zip(written[:2], expected[:2], strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize("rows", [1, 9, 130])
@pytest.mark.parametrize(
    "layout", [None, Layout("int8", 64, F32), Layout("int4", 32, F32, input_block=32)]
)
def test_the_cpus_gate(layout, rows, on_cpu):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows + 1, 64)).astype("f") * 10.0 ** rng.integers(-2, 2, (rows + 1, 1))
    method = CPU.scaled_method(layout, 64) if layout else CPU.linear_method(int8=False)
    arrays = tuple(method.prepare(matrix_of(layout, rng, 64, 900 + 7), 1)[0] for _ in range(2))
    found = CPU.gated_matmul(x.astype("f"), ServingMatrix(arrays, method), "silu", rows)
    expected = gated("silu", *method.matmul(x.astype("f"), arrays, [907] * 2, rows, False))
    np.testing.assert_allclose(found, expected, rtol=2e-6, atol=1e-30)
