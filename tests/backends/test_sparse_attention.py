"""Every kernel for sparse attention, against its definition in NumPy."""

import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maxtext_vllm.backends import fused_checks, sparse_checks
from maxtext_vllm.backends.base import GPU_SETTING, Backend
from maxtext_vllm.backends.cpu import library
from maxtext_vllm.backends.cpu.backend import CpuBackend
from maxtext_vllm.backends.gpu.backend import GpuBackend
from maxtext_vllm.backends.gpu.kernels import top_keys
from maxtext_vllm.backends.paged import stored_dtype, token_shape, value_dim
from maxtext_vllm.backends.self_check import CheckFailed, SelfCheck
from maxtext_vllm.backends.sparse import Region, token_width
from maxtext_vllm.backends.tpu import top_keys as tpu_top_keys
from maxtext_vllm.backends.tpu.backend import TpuServingBackend
from maxtext_vllm.backends.xla import sparse_attention
from maxtext_vllm.backends.xla.sparse_attention import IndexQueries
from maxtext_vllm.model import architecture as arch
from maxtext_vllm.runtime.batching import SequenceChunk
from tests.helpers import models
from tests.helpers.attention import forward_batch
from tests.helpers.runners import gpu

LINE, PAGE, TOKENS = 64, 16, 8
F32, BF16 = jnp.dtype("float32"), jnp.dtype("bfloat16")
BACKENDS = {"xla": Backend(), "cpu": CpuBackend(), "gpu": GpuBackend(gpu=gpu(), gives_way=False)}
NORM, ROPE = arch.Norm(1e-6), arch.Rope(1e4)
CONFIGS = {
    "latent": arch.AttentionConfig(35, 35, 24, ROPE, 0.2, latent=arch.Latent(8, 70, 6, 8, NORM)),
    "grouped": arch.AttentionConfig(6, 2, 20, ROPE, 0.3),
    "compressed": arch.AttentionConfig(
        4, 1, 32, ROPE, 0.2, sinks=True, compressed=arch.Compressed(8, 2, 4, 8)
    ),
}
INDEXERS = BACKENDS | {"tpu": TpuServingBackend()}
backends = pytest.mark.parametrize("name", BACKENDS)
indexers = pytest.mark.parametrize("name", INDEXERS)


def run(name, function, *operands):
    assert library.available()
    with jax.default_device(jax.devices("cpu" if name == "cpu" else None)[0]):
        return np.asarray(function(*operands))


def poisoned_lines(count, dtype):
    return np.full((count, LINE), np.nan, dtype)


def put(lines, address, vector):
    lines.reshape(-1)[address * LINE : address * LINE + len(vector)] = vector


@functools.cache
def choosing(name, top_k, region):
    def choose(queries, lines, batch):
        return INDEXERS[name].top_keys(top_k, queries, lines, region, batch)

    return jax.jit(choose)


def check_choice(name, top_k, stride, heads, dtype, chunks, seed, columns):
    """Small integers make every score exact, and many of them equal."""
    rng, dim = np.random.default_rng(seed), 20
    region = Region(3, dim, 1, stride, PAGE, PAGE, page_lines=32)
    tables = rng.permutation(3 * columns).reshape(3, columns)
    lines = poisoned_lines(tables.size * 32, dtype)
    q = rng.integers(-1, 2, (TOKENS, heads, dim)).astype(dtype)
    weights = rng.integers(-1, 3, (TOKENS, heads)).astype(np.float32)
    expected = np.full((TOKENS, top_k), -1)
    token = 0
    for table, (start, count) in zip(tables, chunks, strict=False):
        keys = rng.integers(-1, 2, ((start + count) // stride, dim))
        for index, key in enumerate(keys):
            page, slot = divmod((index + 1) * stride - 1, PAGE)
            put(lines, table[page] * 32 + 3 + slot // stride, key)
        for position in range(start, start + count):
            products = keys[: (position + 1) // stride] @ q[token].astype(float).T
            best = np.argsort(-(products.clip(0) @ weights[token]), kind="stable")[:top_k]
            expected[token, : len(best)] = best
            token += 1
    runs = [
        SequenceChunk([0] * n, at, table) for (at, n), table in zip(chunks, tables, strict=False)
    ]
    operands = IndexQueries(q, weights), lines.view(stored_dtype(dtype))
    found = run(
        name, choosing(name, top_k, region), *operands, forward_batch(runs, TOKENS, 3, columns)
    )
    np.testing.assert_array_equal(found < 0, expected < 0)
    np.testing.assert_array_equal(np.sort(found), np.sort(expected))


@indexers
@pytest.mark.parametrize(
    ("top_k", "stride", "heads", "dtype"),
    [(7, 1, 35, F32), (5, 3, 2, BF16), (2, 40, 4, F32), (9, 4, 3, BF16)],
)
@settings(max_examples=8)
@given(
    chunks=st.lists(st.tuples(st.integers(0, 300), st.integers(1, 2)), min_size=1, max_size=3),
    seed=st.integers(0, 2**16),
)
def test_the_indexer_takes_the_best_keys_and_the_earlier_of_equals(
    name, top_k, stride, heads, dtype, chunks, seed
):
    check_choice(name, top_k, stride, heads, dtype, chunks, seed, columns=19)


@indexers
def test_the_indexer_past_its_blocks(name):
    with (
        mock.patch.object(top_keys, "_MOST_SCORES", 4 * 4800),
        mock.patch.object(tpu_top_keys, "_SCORED_KEYS", 256),
    ):
        check_choice(name, 2100, 1, 3, F32, [(4500, 3), (2098, 4)], 0, columns=300)


@settings(max_examples=10)
@given(seed=st.integers(0, 2**16), odd=st.sampled_from([0, np.nan, np.inf, -np.inf, 1e-30]))
def test_the_tpus_indexer_orders_scores_of_any_sign_and_size(seed, odd):
    rng, region = np.random.default_rng(seed), Region(0, 1, 1, 1, PAGE, PAGE, page_lines=PAGE)
    lines = np.exp(rng.normal(0, 8, (40 * PAGE, LINE))).astype(np.float32)
    lines[rng.random(len(lines)) < 0.03] = odd
    q = np.ones((TOKENS, 1, 1), np.float32)
    queries = IndexQueries(q, rng.choice(np.float32([-1, 1]), (TOKENS, 1)))
    batch = forward_batch([SequenceChunk([0] * 6, 600, range(40))], TOKENS, 3, 40)
    found, plain = (choosing(name, 50, region)(queries, lines, batch) for name in ("tpu", "xla"))
    np.testing.assert_array_equal(np.sort(found), np.sort(plain))


def attention_by_definition(config, q, vectors, sinks):
    parts, kv_heads, dim = token_shape(config)
    vectors = vectors.astype(float).reshape(-1, parts, kv_heads, dim)
    vectors = vectors.repeat(config.heads // kv_heads, axis=2)
    weights = np.exp(np.einsum("hd,shd->hs", q.astype(float), vectors[:, 0]) * config.query_scale)
    total = weights.sum(axis=1) + (1e-300 if sinks is None else np.exp(sinks))
    return np.einsum("hs,shd->hd", weights, vectors[:, -1, :, : value_dim(config)]) / total[:, None]


@backends
@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize(("keys", "dtype"), [(45, F32), (1100, BF16)])
def test_attention_reads_only_its_list(name, kind, keys, dtype):
    """One list is empty, and one has a key that is NaN."""
    rng, config = np.random.default_rng(0), CONFIGS[kind]
    vectors = rng.normal(size=(60, token_width(config))).astype(dtype)
    vectors[59] = np.nan
    lines = poisoned_lines(200, dtype)
    for index, vector in enumerate(vectors):
        put(lines, 1 + 3 * index, vector)
    chosen = np.where(rng.random((4, keys)) < 0.3, -1, rng.integers(0, 59, (4, keys)))
    chosen[1], chosen[2, 5], chosen[3, 20:] = -1, 59, -1
    q = rng.normal(size=(4, config.heads, token_shape(config)[2])).astype(dtype)
    sinks = rng.normal(3, size=config.heads).astype(np.float32) if config.sinks else None
    addresses = np.where(chosen < 0, -1, 1 + 3 * chosen).astype(np.int32)
    attend = jax.jit(functools.partial(BACKENDS[name].sparse_attention, config))
    with mock.patch.object(sparse_attention, "TILE_NUMBERS", 2**13):
        found = run(name, attend, q, lines.view(stored_dtype(dtype)), addresses, sinks).astype(
            float
        )
    assert np.isnan(found[2]).all()
    for token in 0, 1, 3:
        own = vectors[chosen[token][chosen[token] >= 0]]
        expected = attention_by_definition(config, q[token], own, sinks)
        models.assert_close(found[token], expected, 1e-5 if dtype == F32 else 2e-2)


def test_the_cpu_refuses_an_address_outside_the_cache():
    config = CONFIGS["grouped"]
    operands = np.zeros((1, 6, 20), np.float32), np.zeros((4, LINE), np.float32)
    with pytest.raises(Exception, match="outside its tokens or the KV pool"):
        attend = jax.jit(functools.partial(CpuBackend().sparse_attention, config))
        run("cpu", attend, *operands, np.array([[3]], np.int32), None)


@dataclasses.dataclass(frozen=True)
class Faulty(Backend):
    def top_keys(self, *arguments):
        return super().top_keys(*arguments).at[0, 0].set(-1)

    def sparse_attention(self, config, q, lines, addresses, sinks):
        return super().sparse_attention(config, q, lines, addresses[:, 8:], sinks)

    def write_streams(self, hidden, output, write):
        return super().write_streams(hidden, output, write._replace(weights=write.weights / 2))

    def sinkhorn(self, streams, logits):
        return super().sinkhorn(streams, logits).swapaxes(1, 2)


@pytest.mark.parametrize(
    "compare",
    [
        lambda check: sparse_checks.top_keys(check, 9, 4, Region(2, 16, 1, 4, PAGE, PAGE, 16)),
        lambda check: sparse_checks.sparse_attention(check, CONFIGS["compressed"]),
        lambda check: fused_checks.sinkhorn(check, arch.Streams(3, "sinkhorn", 1e-6, 20)),
        lambda check: fused_checks.hyper_connection(check, arch.Streams(2, "independent"), 8),
    ],
    ids=["indexer", "attention", "sinkhorn", "streams"],
)
def test_the_start_up_checks_pass_the_gpus_kernels_and_fail_faulty_ones(compare):
    compare(SelfCheck(BACKENDS["gpu"], F32, jax.devices()[0], GPU_SETTING))
    with pytest.raises(CheckFailed):
        compare(SelfCheck(Faulty(), F32, jax.devices()[0], GPU_SETTING))
