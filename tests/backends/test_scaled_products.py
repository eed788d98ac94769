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
from maxtext_vllm.backends.gpu.backend import GpuBackend
from maxtext_vllm.backends.gpu.kernel_tools import Gpu
from maxtext_vllm.backends.self_check import random_matrix
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.quant.coded import Layout
from maxtext_vllm.quant.scaled import ScaledMatrix
from tests.helpers.deviceless import compile_for
from tests.helpers.models import assert_close
from tests.helpers.runners import gpu

BACKENDS = {"xla": Backend(), "cpu": CpuBackend(), "gpu": GpuBackend(gpu=gpu())}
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


class SwapsHalves(GpuBackend):
    def scaled_grouped_matmul(self, x, matrices, group_sizes):
        return super().scaled_grouped_matmul(jnp.roll(x, x.shape[1] // 2, 1), matrices, group_sizes)


def test_a_wrong_product_stops_the_start():
    arguments = LAYOUTS["awq"], BF16, jax.devices()[0]
    BACKENDS["gpu"].check_layout(*arguments)
    with pytest.raises(ConfigError, match="int4 product differs"):
        SwapsHalves(gpu=gpu()).check_layout(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("rows", [8, 256, 2048])
@pytest.mark.parametrize(("topology", "chip"), [("h100-1", Gpu()), ("a100-1", Gpu((8, 0), 108))])
def test_the_kernel_compiles_and_makes_no_decoded_copy(name, topology, chip, rows):
    matrices = jax.eval_shape(ScaledMatrix.of, LAYOUTS[name].abstract((8, 4096, 1536)))
    x = jax.ShapeDtypeStruct((rows, 4096), BF16)
    sizes = jax.ShapeDtypeStruct((8,), jnp.int32)
    product = GpuBackend(gpu=chip).scaled_grouped_matmul
    compiled = compile_for(topology, product, x, matrices, sizes)
    assert compiled.memory_analysis().temp_size_in_bytes < 4096 * 1536 * 2
