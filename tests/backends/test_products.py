import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maxtext_vllm.backends.base import Backend
from maxtext_vllm.backends.cpu import library, matmul
from maxtext_vllm.backends.self_check import random_matrix
from maxtext_vllm.backends.xla import matmul as xla_matmul
from maxtext_vllm.quant.coded import CodedMatrix, Layout
from maxtext_vllm.quant.eight_bit import Quantized
from maxtext_vllm.quant.scaled import ScaledMatrix
from tests.helpers.models import assert_close

fuse = jax.jit(matmul.matmul)


@jax.jit
def pack(kernels):
    if isinstance(kernels, Quantized):
        kernels = CodedMatrix("int8", kernels.values.shape[1], kernels.values, kernels.scales)
    return matmul.pack_coded(kernels) if isinstance(kernels, CodedMatrix) else matmul.pack(kernels)


@jax.jit
def product(x, kernels, sizes):
    if isinstance(kernels, matmul.Packed):
        return matmul.matmul(x, [kernels], sizes)[0]
    if isinstance(kernels, Quantized):
        kernels = ScaledMatrix("int8", kernels.values, kernels.scales)
    return Backend().grouped_matmul(x, kernels, sizes)


@pytest.fixture(autouse=True)
def _on_cpu():
    assert library.available()
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.parametrize(
    ("depth", "width", "dtype", "packed"),
    [
        (7, 5, "bfloat16", True),
        (2100, 97, "bfloat16", True),
        (96, 45, "bfloat16", True),
        (5120, 97, "bfloat16", True),
        (128, 45, "int8", True),
        (5120, 97, "int8", True),
        (33, 64, "float32", True),
        (33, 70, "float16", True),
        (33, 20, "float32", False),
        (33, 45, "int8", True),
        (33, 20, "int8", False),
    ],
)
@settings(max_examples=25)
@given(sizes=st.lists(st.integers(0, 60), min_size=3, max_size=3), seed=st.integers(0, 2**16))
def test_grouped_products_equal_numpys(depth, width, dtype, packed, sizes, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(180, depth)).astype(np.float32)
    kernels = (rng.normal(size=(3, depth, width)) / depth**0.5).astype(np.float32)
    if dtype == "int8":
        kernels = Quantized.of(kernels, (1,))
        meant = np.asarray(kernels.values) * np.asarray(kernels.scales)
    else:
        meant = kernels = kernels.astype(jnp.dtype(dtype))
    expected = np.zeros((180, width))
    for kernel, end, size in zip(meant, np.cumsum(sizes), sizes, strict=True):
        expected[end - size : end] = x[end - size : end].astype(float) @ kernel.astype(float)
    assert_close(
        product(x, pack(kernels) if packed else kernels, np.array(sizes, np.int32)), expected, 3e-5
    )


@pytest.mark.parametrize("depth", [33, 64])
@settings(max_examples=10)
@given(live=st.integers(0, 40), seed=st.integers(0, 2**16))
def test_fused_products_of_any_kinds_equal_separate_ones(depth, live, seed):
    rng, sizes = np.random.default_rng(seed), np.array([live], np.int32)
    x = rng.normal(size=(40, depth)).astype(np.float32)
    a, b, c = (rng.normal(size=(1, depth, width)).astype(np.float32) for width in (200, 5, 97))
    weights = [pack(a.astype(jnp.bfloat16)), pack(b), pack(Quantized.of(c, (1,)))]
    for fused, each in zip(fuse(x, weights, sizes), weights, strict=True):
        np.testing.assert_array_equal(fused, product(x, each, sizes))


@pytest.mark.parametrize(
    "kind",
    ["bfloat16", "float16", "float32", Layout("int8", 320, np.dtype("float16"))]
    + [Layout(code, 32, np.dtype("float16")) for code in ("int8", "fp8", "int4", "fp4")]
    + [Layout(code, 32, np.dtype("float16"), has_zeros=True) for code in ("int8", "int4")],
)
def test_a_rows_product_does_not_depend_on_its_batch(kind):
    rng, shape = np.random.default_rng(0), (1, 320, 70)
    x = rng.normal(size=(64, 320)).astype(np.float32)
    if isinstance(kind, Layout):
        weights = pack(random_matrix(kind, shape))
    else:
        weights = pack(rng.normal(size=shape).astype(jnp.dtype(kind)))
    first_rows = [
        np.asarray(product(x, weights, np.array([live], np.int32)))[0] for live in range(1, 65)
    ]
    assert all(np.array_equal(row, first_rows[0]) for row in first_rows)


@pytest.mark.parametrize("power", [-40, 40])
def test_a_4_bit_product_is_as_exact_for_very_small_and_large_rows(power):
    x = np.random.default_rng(0).normal(size=(9, 320)).astype(np.float32)
    weights = pack(random_matrix(Layout("int4", 32, np.dtype("float16")), (1, 320, 70)))
    sizes = np.array([9], np.int32)
    scaled = np.asarray(product(x * 2.0**power, weights, sizes))
    np.testing.assert_array_equal(scaled / 2.0**power, product(x, weights, sizes))


def test_bfloat16_weights_take_every_bit_of_a_float32_row():
    x = np.random.default_rng(0).normal(size=(40, 64)).astype(np.float32)
    x *= 10.0 ** np.linspace(-20, 20, 64, dtype=np.float32)
    identity = pack(np.eye(64, dtype=jnp.bfloat16)[None])
    np.testing.assert_array_equal(product(x, identity, np.array([40], np.int32)), x)


@pytest.mark.parametrize("int8", [False, True])
def test_a_row_that_is_zero_tiny_huge_or_not_finite_harms_no_other(int8):
    rng, sizes = np.random.default_rng(0), np.array([7], np.int32)
    kernels = rng.normal(size=(1, 128, 40)).astype(np.float32)
    weights = pack(Quantized.of(kernels, (1,)) if int8 else kernels.astype(jnp.bfloat16))
    factors = np.array([[1], [2.0**-60], [2.0**60], [0], [1], [1], [1]], np.float32)
    x = rng.normal(size=(1, 128)).astype(np.float32) * factors
    x[5, 77], x[6, 3] = np.nan, -np.inf
    result = np.asarray(product(x, weights, sizes))
    np.testing.assert_array_equal(result[:5], result[0] * factors[:5])
    assert np.isfinite(result[:5]).all() and not np.isfinite(result[5:]).any()


@pytest.mark.parametrize("depth", [9, 64])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "int8"])
def test_a_packed_head_is_also_the_embedding_table(dtype, depth):
    head = np.random.default_rng(0).normal(size=(1, depth, 70)).astype(np.float32)
    if dtype == "int8":
        head = Quantized.of(head, (1,))
        meant = np.asarray(head.values) * np.asarray(head.scales)
    else:
        meant = head = head.astype(jnp.dtype(dtype))
    rows = jax.jit(matmul.columns)(pack(head), np.arange(70))
    np.testing.assert_array_equal(rows, meant[0].T.astype(np.float32))


def test_with_no_compiler_the_kernels_are_reported_absent(monkeypatch, tmp_path, log):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    monkeypatch.setenv("MAXTEXT_VLLM_CACHE", str(tmp_path))
    assert not library._register.__wrapped__()
    assert "Install a C++17 compiler" in log.text


def test_rows_that_a_tpu_leaves_unwritten_reach_no_gradient(monkeypatch):
    ragged_dot = jax.lax.ragged_dot

    def careless(x, kernels, sizes, **options):
        @jax.custom_vjp
        def spoil(x):
            return x

        live = jnp.arange(len(x))[:, None] < sizes.sum()
        spoil.defvjp(lambda x: (x, None), lambda _, dx: (jnp.where(live, dx, jnp.nan),))
        return ragged_dot(spoil(x), kernels, sizes, **options)

    monkeypatch.setattr(jax.lax, "ragged_dot", careless)
    kernels, sizes = jnp.ones((2, 3, 4)), jnp.array([1, 2])
    dx = jax.grad(lambda x: xla_matmul._ragged_dot(x, kernels, sizes).sum())(jnp.ones((5, 3)))
    np.testing.assert_array_equal(dx[:, 0], [4, 4, 4, 0, 0])


@pytest.mark.parametrize(("depth", "dtype"), [(256, "bfloat16"), (1100, "float32")])
@settings(max_examples=10)
@given(live=st.integers(1, 90), power=st.integers(-60, 60), seed=st.integers(0, 2**16))
def test_products_in_16_bit_integers(depth, dtype, live, power, seed):
    """A row that is a multiple of a column gives the largest sums, which must not overflow."""
    rng = np.random.default_rng(seed)
    kernel = (rng.normal(size=(1, depth, 70)) * rng.lognormal(size=70)).astype(jnp.dtype(dtype))
    kernel[0, :, 0] = 2 - 2**-7
    x = (rng.normal(size=(90, depth)) * 2.0**power).astype(np.float32)
    x[0], x[1], x[2, 5], x[3], x[4, 9] = 3, -kernel[0, :, 1], 1e3 * 2.0**power, 0, np.inf
    weights = jax.jit(matmul.pack_shorts)(kernel)
    found, whole = (np.array(product(x, weights, np.int32([n]))) for n in (live, 90))
    np.testing.assert_array_equal(found[:live], whole[:live])
    assert np.isnan(whole[4]).all() and not found[live:].any()
    x, whole, kernel = (
        np.delete(x, 4, 0).astype(float),
        np.delete(whole, 4, 0),
        kernel[0].astype(float),
    )
    sizes = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(kernel, axis=0))
    assert (np.abs(whole - x @ kernel) <= 1e-3 * sizes / depth**0.5).all()
