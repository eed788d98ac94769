"""Each row's own adapter, by the CPU kernel and by its plain twin."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maxtext_vllm.backends.cpu import library, lora
from maxtext_vllm.backends.xla import matmul
from maxtext_vllm.lora.method import LoraStacks


@pytest.mark.parametrize("kernel", [lora.lora_matmul, matmul.lora_matmul], ids=["cpu", "xla"])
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
    with jax.default_device(jax.devices("cpu")[0]):
        together = jax.jit(kernel)(x, products, stacks, slots)
        alone = jax.jit(kernel)(x[-1:], [p[-1:] for p in products], stacks, slots[-1:])
    for index, product in enumerate(products):
        update = np.einsum("td,trd,trw->tw", x.astype(float), a[index][slots], b[index][slots])
        expected = product + update * (slots >= 0)[:, None]
        np.testing.assert_allclose(together[index], expected, atol=1e-4, rtol=1e-5)
        if kernel is lora.lora_matmul:
            np.testing.assert_array_equal(alone[index], together[index][-1:])
