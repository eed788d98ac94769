"""Each row's own adapter, by each kernel and by their plain twin."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maxtext_vllm.backends.cpu import library, lora
from maxtext_vllm.backends.gpu.backend import GpuBackend
from maxtext_vllm.backends.xla import matmul
from maxtext_vllm.lora.method import LoraStacks
from tests.helpers.runners import gpu

ON_A_GPU = GpuBackend(gpu=gpu(), gives_way=False).lora_matmul


@pytest.mark.parametrize(
    "kernel", [lora.lora_matmul, matmul.lora_matmul, ON_A_GPU], ids=["cpu", "xla", "gpu"]
)
@settings(max_examples=15)
@given(
    depth=st.integers(1, 70),
    widths=st.lists(st.integers(1, 100), min_size=1, max_size=3),
    capacity=st.integers(1, 9),
    slots=st.lists(st.integers(-1, 2), min_size=1, max_size=12),
)
def test_a_row_gets_its_own_update_in_any_batch(kernel, depth, widths, capacity, slots):
    assert library.available()
    rng = np.random.default_rng(0)
    x = rng.standard_normal((len(slots), depth), np.float32)
    products = [rng.standard_normal((len(slots), width), np.float32) for width in widths]
    ranks = [rng.integers(0, capacity + 1, 3, np.int32) for _ in widths]
    used = [(np.arange(capacity) < each[:, None])[..., None] for each in ranks]
    a = [rng.standard_normal((3, capacity, depth), np.float32) * mask for mask in used]
    b = [rng.standard_normal((3, capacity, p.shape[1]), np.float32) for p in products]
    stacks = LoraStacks(a, b, ranks)
    slots = np.array(slots, np.int32)
    with jax.default_device(jax.devices(None if kernel is ON_A_GPU else "cpu")[0]):
        together = jax.jit(kernel)(x, products, stacks, slots)
        alone = jax.jit(kernel)(x[-1:], [p[-1:] for p in products], stacks, slots[-1:])
    for index, product in enumerate(products):
        update = np.einsum("td,trd,trw->tw", x.astype(float), a[index][slots], b[index][slots])
        expected = product + update * (slots >= 0)[:, None]
        np.testing.assert_allclose(together[index], expected, atol=1e-4, rtol=1e-5)
        if kernel is lora.lora_matmul:
            np.testing.assert_array_equal(alone[index], together[index][-1:])


@pytest.mark.parametrize("rows", [20, 300])
def test_the_gpu_kernel_past_its_tiles_keeps_a_broken_adapter_to_its_own_rows(rows):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, 150), np.float32) / 100
    products = [rng.standard_normal((rows, width), np.float32) for width in (40, 33)]
    ranks = [np.array([70, 3, 65], np.int32), np.array([1, 0, 1], np.int32)]
    used = [(np.arange(each.max()) < each[:, None])[..., None] for each in ranks]
    a = [rng.standard_normal((*mask.shape[:2], 150), np.float32) * mask for mask in used]
    b = [
        rng.standard_normal((3, n, p.shape[1]), np.float32)
        for n, p in zip((70, 1), products, strict=True)
    ]
    slots = rng.integers(-1, 3, rows, np.int32)
    expected = matmul.lora_matmul(x, products, LoraStacks(a, b, ranks), slots)
    b[0][1] = np.inf
    found = jax.jit(ON_A_GPU)(x, products, LoraStacks(a, b, ranks), slots)
    assert not np.isfinite(found[0][slots == 1]).any()
    for ours, plain in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours[slots != 1], plain[slots != 1], atol=1e-5, rtol=1e-5)
