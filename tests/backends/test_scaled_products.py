"""Each back end's products with quantized matrices, against NumPy on the decoded ones."""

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
from maxtext_vllm.backends.gpu import products as gpu_products
from maxtext_vllm.backends.gpu.backend import GpuBackend
from maxtext_vllm.backends.gpu.kernels import codes
from maxtext_vllm.backends.self_check import random_matrix
from maxtext_vllm.quant.coded import CodedMatrix, Layout, bits_of
from tests.helpers.models import assert_close
from tests.helpers.runners import ON_GPU, gpu
from tests.helpers.triton_interpreter import run_ptx

BACKENDS = {"xla": Backend(), "cpu": CpuBackend(), "gpu": GpuBackend(gpu=gpu(), gives_way=False)}
F32, F16, BF16 = (jnp.dtype(name) for name in ("float32", "float16", "bfloat16"))
LAYOUTS = {
    "fp8 blocks": Layout("fp8", 128, F32),
    "fp8 channels": Layout("fp8", 4096, BF16),
    "int8 with zeros": Layout("int8", 64, F16, has_zeros=True),
    "int4": Layout("int4", 32, BF16),
    "awq": Layout("int4", 128, F16, has_zeros=True),
    "mxfp4": Layout("fp4", 32, BF16),
    "tiny groups": Layout("int4", 4, F32),
    "act order": Layout("int4", 32, F16, has_zeros=True, act_order=True),
    "wide act order": Layout("int4", 128, F32, has_zeros=True, act_order=True),
}
ROWS, DEPTH, WIDTH = 40, 320, 70  # The last group of 128 is short.


@functools.cache
def products(method):
    def both(x, matrices, sizes):
        first = jax.tree.map(lambda array: array[0], matrices)
        (dense,) = method.matmul(x, method.prepare(first, 1), [WIDTH], None, True)
        (grouped,) = method.grouped_matmul(x, method.prepare(matrices, 1), [WIDTH], sizes)
        return dense, grouped

    return jax.jit(both)


@pytest.mark.parametrize(
    ("backend", "name"),
    # On one device, rows are sorted by group before a method sees them.
    [(b, name) for b in BACKENDS for name in LAYOUTS if b != "cpu" or "act order" not in name],
)
@settings(max_examples=8)
@given(sizes=st.lists(st.integers(0, 13), min_size=3, max_size=3), seed=st.integers(0, 2**16))
def test_products_equal_numpys(backend, name, sizes, seed):
    assert library.available()
    matrices = random_matrix(LAYOUTS[name], (3, DEPTH, WIDTH), seed)
    x = np.random.default_rng(seed).normal(size=(ROWS, DEPTH)).astype(np.float32) / DEPTH**0.5
    decoded = matrices.decode().astype(float)
    expected = np.zeros((ROWS, WIDTH))
    for kernel, end, size in zip(decoded, np.cumsum(sizes), sizes, strict=True):
        expected[end - size : end] = x[end - size : end] @ kernel
    method = BACKENDS[backend].scaled_method(LAYOUTS[name], DEPTH)
    with jax.default_device(jax.devices("cpu" if backend == "cpu" else None)[0]):
        dense, grouped = products(method)(x, matrices.for_shards(1, 1), np.array(sizes, np.int32))
    assert_close(dense, x @ decoded[0], 1e-5)
    assert_close(grouped, expected, 1e-5)


@pytest.mark.parametrize("code", ["int8", "fp8", "int4", "fp4"])
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_the_gpus_instructions_decode_every_word_exactly(code, dtype):
    words = np.arange(2**16, dtype=np.uint16)
    bits = bits_of(code)
    for part, text in enumerate(codes.decoders(code, dtype).splitlines()):
        found = run_ptx(text, words.view(np.uint32)).view(dtype).astype(np.float32)
        stored = (words >> bits * part & 2**bits - 1).astype(np.uint8)
        expected = CodedMatrix(code, 1, stored[None], np.ones((1, 2**16))).decode()[0]
        real = ~np.isnan(expected)  # A checkpoint that has FP8's NaN is refused.
        np.testing.assert_array_equal(found[real], expected[real])
    assert part == 16 // bits - 1


@pytest.mark.parametrize("name", ["fp8 channels", "int8 with zeros", "awq", "mxfp4"])
@pytest.mark.parametrize(("rows", "dtype"), [(3, BF16), (30, F16), (1100, BF16)])
def test_the_gpus_split_depth_and_tall_tiles_in_16_bits(name, rows, dtype):
    depth = 256 if rows > 32 else 1664
    matrix = random_matrix(LAYOUTS[name], (depth, 132)).for_shards(1, 1)
    x = (np.random.default_rng(0).normal(size=(rows, depth)) / depth**0.5).astype(dtype)
    tiled = codes.TiledMatrix.of(matrix)
    assert (gpu_products.splits(gpu(), x, tiled) > 1) == (rows <= 32)
    np.testing.assert_array_equal(tiled.astype(F32), matrix.decode())
    found = BACKENDS["gpu"].scaled_matmul(x, tiled, in_float32=True)
    assert_close(found, x.astype(float) @ matrix.decode(), 2**-7 if rows > 32 else 1e-5)


def by_definition(x, code, block):
    blocks = x.reshape(len(x), -1, block)
    scales = np.abs(blocks).max(axis=2, keepdims=True) / np.float32(448 if code == "fp8" else 127)
    whole = (
        (blocks / scales).astype(jnp.float8_e4m3fn) if code == "fp8" else (blocks / scales).round()
    )
    return (whole.astype(float) * scales).reshape(x.shape)


ROUNDED = [
    *(
        (backend, Layout(code, group, F32, input_block=group))
        for backend in ("xla", "gpu")
        for code in ("fp8", "int8")
        for group in (384, 128)
    ),
    ("cpu", Layout("int8", 384, F32, input_block=32)),
    ("cpu", Layout("int8", 96, F16, input_block=32)),
    ("cpu", Layout("int4", 32, BF16, input_block=32)),
    ("cpu", Layout("int4", 384, F32, input_block=32)),
    ("cpu", Layout("int4", 128, F16, has_zeros=True, input_block=32)),
]


@pytest.mark.parametrize(("backend", "layout"), ROUNDED, ids=str)
@settings(max_examples=3)
@given(sizes=st.lists(st.integers(0, 13), min_size=3, max_size=3), seed=st.integers(0, 2**16))
def test_8_bit_activations_are_rounded_by_row_and_block(backend, layout, sizes, seed):
    assert library.available()
    code, block = layout.code, layout.input_block
    matrices = random_matrix(layout, (3, 384, WIDTH), seed)
    rng = np.random.default_rng(seed)
    x = (rng.normal(size=(ROWS, 384)) * 10.0 ** rng.integers(-3, 3, (ROWS, 1))).astype(np.float32)
    x[:, 5] *= 50
    rounded, decoded = by_definition(x, code, block), matrices.decode().astype(float)
    owners = np.repeat([0, 1, 2, 0], [*sizes, ROWS - sum(sizes)])
    expected = np.einsum("td,tdw->tw", rounded, decoded[owners])
    expected[sum(sizes) :] = 0
    x[-1, 7] = np.inf
    method = BACKENDS[backend].scaled_method(layout, 384)
    with jax.default_device(jax.devices("cpu" if backend == "cpu" else None)[0]):
        dense, grouped = products(method)(x, matrices, np.array(sizes, np.int32))
    size = np.abs(rounded @ decoded[0]).max(axis=1, keepdims=True)
    # Hopper's tensor cores keep 14 bits of an FP8 sum.
    tolerance = 1e-3 if ON_GPU and backend == "gpu" and code == "fp8" else 1e-5
    assert_close((dense / size)[:-1], (rounded @ decoded[0] / size)[:-1], tolerance)
    assert_close(grouped / size, expected / size, tolerance)
    assert np.isnan(dense[-1]).all()
