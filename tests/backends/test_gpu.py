"""The GPU back end against its plain twins: on a GPU if there is one, and else interpreted."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maxtext_vllm.backends.base import Backend
from maxtext_vllm.backends.gpu import attention_plan
from maxtext_vllm.backends.gpu.attention import GpuAttention
from maxtext_vllm.backends.gpu.backend import GpuBackend
from maxtext_vllm.backends.gpu.device import Gpu
from maxtext_vllm.backends.paged import token_shape
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families import read_config
from maxtext_vllm.model.layers.parameters import fill
from maxtext_vllm.model.transformer import Transformer
from maxtext_vllm.runtime.batching import SequenceChunk
from maxtext_vllm.runtime.compilation.hlo import host_round_trips
from maxtext_vllm.sharding import serving_mesh
from maxtext_vllm.source import model_shapes
from tests.helpers import models, published
from tests.helpers.attention import forward_batch
from tests.helpers.deviceless import compile_for
from tests.helpers.gpu_kernels import ATTENTIONS, attention
from tests.helpers.models import Fixture, assert_close, slow_unless
from tests.helpers.runners import ON_GPU, gpu, in_two_chunks, runner_for, serving_on

BACKEND = GpuBackend(gpu=gpu(), gives_way=False)


@functools.cache
def products(backend):
    def with_gradients(x, kernels, sizes, cotangent):
        def product(x, kernels):
            return backend.grouped_matmul(x, kernels, sizes).astype(jnp.float32)

        y, pull_back = jax.vjp(product, x, kernels)
        return [y, *pull_back(cotangent)]

    return jax.jit(with_gradients)


@pytest.mark.parametrize(
    ("rows", "depth", "width", "dtype", "stored", "tolerance"),
    [
        (24, 200, 70, "float32", "float32", 1e-4),
        (150, 64, 130, "float32", "float32", 1e-4),
        (24, 7, 5, "bfloat16", "bfloat16", 2**-3),
        (150, 130, 64, "bfloat16", "float32", 2**-2),
        (400, 96, 300, "float16", "float16", 2**-4),
    ],
)
@pytest.mark.parametrize("kernels", ["pallas", slow_unless(False, "triton")])
@settings(max_examples=10)
@given(cuts=st.lists(st.floats(0, 1), min_size=4, max_size=4), seed=st.integers(0, 2**16))
def test_grouped_products_and_their_gradients(
    rows, depth, width, dtype, stored, tolerance, kernels, cuts, seed
):
    backend = dataclasses.replace(BACKEND, kernels=kernels)
    rng = np.random.default_rng(seed)
    sizes = np.diff((np.sort([0, *cuts]) * rows).astype(np.int32))
    x = rng.normal(size=(rows, depth)).astype(jnp.dtype(dtype))
    kernels = rng.normal(size=(4, depth, width)) / depth**0.5
    kernels = kernels.astype(jnp.dtype(stored))
    cotangent = rng.normal(size=(rows, width)).astype(jnp.dtype(dtype)).astype(np.float32)
    wide = kernels.astype(x.dtype).astype(np.float32)
    expected = products(Backend())(x.astype(np.float32), wide, sizes, cotangent)
    x[sizes.sum() :] = np.nan  # Padding.
    for found, wanted in zip(
        products(backend)(x, kernels, sizes, cotangent), expected, strict=True
    ):
        assert_close(np.asarray(found, np.float32), wanted, tolerance)


@pytest.mark.parametrize("rows", [50, 5000])
def test_rows_are_sorted_as_by_the_plain_back_end(rows):
    groups = np.random.default_rng(0).integers(0, 8, rows).astype(np.int32)
    ours, plain = (
        jax.jit(b.sort_by_group, static_argnums=1)(groups, 7) for b in (BACKEND, Backend())
    )
    for found, expected in zip(ours, plain, strict=True):
        np.testing.assert_array_equal(found, expected)


@settings(max_examples=50)
@given(
    chunks=st.lists(st.tuples(st.integers(0, 3000), st.integers(1, 20)), min_size=1, max_size=6),
    window=st.sampled_from([None, 100]),
)
def test_a_plan_covers_each_tiles_keys_once_in_slots_of_its_own(chunks, window):
    tiling = attention_plan.Tiling(rows=16, keys=32, warps=4, stages=2, items=10)
    sequences = [SequenceChunk([0] * count, start, []) for start, count in chunks]
    batch = forward_batch(sequences, 128, 6, 1)
    plan = jax.jit(attention_plan.plan, static_argnums=(2, 3))
    shape = attention_plan.Shape(attention(3, 1, 16, window=window), 16, tiling)
    items, merges = jax.device_get(plan(batch, np.ones(6, bool), shape, 30))
    found = [
        (items.tiles.sequence[i], items.tiles.first_row[i], block)
        for i in range(items.total[0])
        for block in range(items.first_block[i], items.end_block[i])
    ]
    expected = {
        (index, row // 16 * 16, key // 32)
        for index, (start, count) in enumerate(chunks)
        for row in range(3 * count)
        for last in [start + row // 3]
        for key in [*range(max(last + 1 - (window or 2**20), 0), last, 32), last]
    }
    assert sorted(found) == sorted(expected)
    slots = [slot for slot in items.slot[: items.total[0]] if slot >= 0]
    assert slots == list(range(merges.num_slots[: merges.total[0]].sum()))
    assert len(slots) <= attention_plan.max_slots(tiling)


def test_one_long_sequence_occupies_every_multiprocessor():
    short, _ = GpuAttention(16, Gpu()).tilings(ATTENTIONS["Llama"], jnp.dtype("bfloat16"))
    batch = forward_batch([SequenceChunk([0], 16_000, [])], 8, 8, 1)
    shape = attention_plan.Shape(ATTENTIONS["Llama"], 16, short)
    items, _ = attention_plan.plan(batch, np.ones(8, bool), shape, 10)
    assert items.total[0] * 8 >= 132


@pytest.mark.parametrize(
    "name",
    [slow_unless(n == "gpt-oss", n, in_ci=n in ("deepseek3", "qwen3.5")) for n in models.FAMILIES],
)
@pytest.mark.parametrize("kernels", ["auto", slow_unless(False, "triton", in_ci=False)])
def test_every_family_gives_maxtexts_logits(name, kernels):
    fixture = Fixture(name)
    keys = {"load_parameters_path": fixture.path, "model_name": fixture.model_name}
    with serving_on(dataclasses.replace(BACKEND, kernels=kernels)):
        runner = runner_for(fixture.hf, **keys)
    assert_close(in_two_chunks(runner), fixture.logits, fixture.tolerance)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.slow
def test_sharded_and_in_8_bits_it_is_the_plain_back_end():
    folder = Fixture("qwen3-moe").hf
    keys = {"mesh": serving_mesh(expert=2, tensor=2), "quantization": "int8"}
    with serving_on(BACKEND):
        runner = runner_for(folder, **keys)
    assert_close(in_two_chunks(runner), in_two_chunks(runner_for(folder, **keys)))


class IgnoresWindows(GpuAttention):
    def __call__(self, config, *arguments):
        return super().__call__(dataclasses.replace(config, window=None), *arguments)


class WrongAttention(GpuBackend):
    def paged_attention(self, config, dtype, page_size, quantized):
        return IgnoresWindows(page_size, self.gpu, quantized)


class WrongExperts(GpuBackend):
    def grouped_matmul(self, x, kernels, group_sizes):
        return super().grouped_matmul(x, kernels, group_sizes[::-1])


class WrongFlash(GpuBackend):
    def dense_attention(self, config, q, k, v, sinks, batch):
        return super().dense_attention(config, q, jax.lax.stop_gradient(k), v, sinks, batch)


@pytest.mark.parametrize(
    ("backend", "kernel"), [(WrongAttention, "paged attention"), (WrongExperts, "grouped product")]
)
def test_a_wrong_kernel_stops_the_start_and_names_the_way_out(backend, kernel):
    message = f"{kernel} differs.*MAXTEXT_VLLM_GPU_ATTENTION=xla"
    with serving_on(backend(gpu=gpu())), pytest.raises(ConfigError, match=message):
        runner_for(Fixture("gpt-oss").hf)


def test_a_wrong_gradient_stops_a_trainers_start():
    layer = Fixture("mixtral").load().config.layers[0]
    arguments = layer, jnp.dtype("float32"), jax.devices()[0]
    BACKEND.check_training(*arguments)
    with pytest.raises(ConfigError, match="flash attention differs"):
        WrongFlash(gpu=gpu()).check_training(*arguments)


@pytest.mark.parametrize(
    ("topology", "chip"),
    [("h100-1", Gpu()), pytest.param("a100-1", Gpu((8, 0), 108), marks=pytest.mark.exhaustive)],
)
@pytest.mark.slow
def test_a_training_steps_temporaries_grow_with_the_length(topology, chip):
    config = read_config(published.SMALL_MOE | {"num_hidden_layers": 1})

    def compiled(backend, length):
        def loss(values, tokens):
            model = fill(Transformer(config, jnp.bfloat16), values)
            model.backend = backend
            return jax.nn.logsumexp(model(tokens), axis=-1).mean()

        shapes = model_shapes(config).items()
        values = {path: jax.ShapeDtypeStruct(shape, jnp.float32) for path, shape in shapes}
        tokens = jax.ShapeDtypeStruct((1, length), jnp.int32)
        return compile_for(topology, jax.grad(loss), values, tokens)

    programs = [compiled(GpuBackend(gpu=chip), length) for length in (4096, 8192)]
    short, long = (program.memory_analysis().temp_size_in_bytes for program in programs)
    scores = 8 * 8192**2 * 2  # One layer's, in bfloat16.
    assert long < 2.2 * short and long < scores / 2
    assert host_round_trips(programs[1].as_text()) == 0


@pytest.mark.parametrize("name", ATTENTIONS)
@pytest.mark.parametrize(
    "kind",
    [
        slow_unless(False, kind, in_ci=kind == "bfloat16")
        for kind in ("bfloat16", "float32", "int8", "fp8")
    ],
)
def test_published_head_sizes_compile_for_ampere_and_hopper_or_run_on_this_gpu(name, kind):
    config = ATTENTIONS[name]
    quantized = kind if kind.endswith("8") else None
    dtype = jnp.dtype("bfloat16" if quantized else kind)
    if ON_GPU:
        layer = Fixture("llama3.1").load().config.layers[0]
        layer = dataclasses.replace(layer, attention=config)
        kernel = BACKEND.paged_attention(config, dtype, 16, quantized)
        BACKEND.check_serving(layer, kernel, BACKEND.linear_method(False), dtype, jax.devices()[0])
        ported = dataclasses.replace(kernel, in_triton=True)
        BACKEND.check_serving(layer, ported, BACKEND.linear_method(False), dtype, jax.devices()[0])
        return
    parts, kv_heads, dim = token_shape(config)
    q, k = (jax.ShapeDtypeStruct((128, heads, dim), dtype) for heads in (config.heads, kv_heads))
    sinks = jax.ShapeDtypeStruct((config.heads,), jnp.float32) if config.sinks else None
    batch = jax.eval_shape(lambda: forward_batch([], 128, 8, 64))
    for topology, chip in ("h100-1", Gpu()), ("a100-1", Gpu((8, 0), 108)):
        kernel = GpuAttention(16, chip, quantized)
        pages = kernel.page(config, dtype)
        cache = jax.tree.map(lambda page: page.update(shape=(99, *page.shape)), pages)
        arguments = q, k, k if parts == 2 else None, sinks, cache, batch
        compiled = compile_for(topology, functools.partial(kernel, config), *arguments)
        assert "paged_attention_kernel" in compiled.as_text()
