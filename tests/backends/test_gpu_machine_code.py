"""Every Triton kernel, compiled to machine code for GPUs that are not here."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

from maxtext_vllm.backends.gpu import products
from maxtext_vllm.backends.gpu.backend import GpuBackend
from maxtext_vllm.backends.gpu.device import Gpu
from maxtext_vllm.backends.gpu.kernels.codes import TiledMatrix
from maxtext_vllm.quant.coded import Layout
from tests.helpers import gpu_kernels
from tests.helpers.deviceless import compile_for
from tests.helpers.gpu_kernels import BF16, F16, F32, LAYOUTS, array
from tests.helpers.models import slow_unless
from tests.helpers.sass import CHIPS, kernels_of

WEIGHTS_ONLY = [name for name, layout in LAYOUTS.items() if not layout.input_block]


def product_kernel(chip, layout, rows, dtype=BF16):
    tile = functools.partial(TiledMatrix.of, input_block=layout.input_block)
    matrix = jax.eval_shape(tile, layout.abstract((4096, 6144)))
    multiply = functools.partial(products.matmul, dtype=dtype)
    *rounding, kernel = kernels_of(chip, multiply, array(dtype, rows, 4096), matrix)
    assert len(rounding) == bool(layout.input_block)
    return kernel


@pytest.mark.parametrize("name", [slow_unless(name == "awq", name) for name in WEIGHTS_ONLY])
@pytest.mark.parametrize("dtype", [BF16, slow_unless(False, F16, in_ci=False)])
def test_decode_spends_at_most_four_instructions_a_weight_and_spills_nothing(name, dtype):
    kernel = product_kernel("h100", LAYOUTS[name], 8, dtype)
    assert 1 < kernel.instructions_per_weight() <= 4
    assert kernel.resources()[1] == 0
    assert not kernel.inner_loop()["LDG"]  # Nothing in the loop waits for memory.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chip", "name", "instruction"),
    [
        ("h100", "fp8 by token", "QGMMA"),
        ("h100", "fp8 by block", "QGMMA"),
        ("h100", "int8 by token", "IGMMA"),
        ("a100", "int8 by token", "IMMA"),
        ("b200", "fp8 by token", "UTCQMMA"),
    ],
)
def test_prefill_with_8_bit_activations_uses_8_bit_tensor_cores(chip, name, instruction):
    kernel = product_kernel(chip, LAYOUTS[name], 2048)
    assert {each for each in kernel.inner_loop() if "MMA" in each} == {instruction}
    assert kernel.resources()[1] == 0


def test_ampere_has_no_fp8_activations():
    a100, h100 = (GpuBackend(gpu=Gpu(*CHIPS[chip])) for chip in ("a100", "h100"))
    fp8 = Layout("fp8", 128, F32)
    assert [each.input_block(fp8, 4096, BF16) for each in (a100, h100)] == [0, 128]
    assert not h100.input_block(replace(fp8, code="int4"), 4096, BF16)


@pytest.mark.parametrize("case", gpu_kernels.CASES)
@pytest.mark.parametrize("chip", [slow_unless(False, c, in_ci=c == "h100") for c in CHIPS])
def test_every_kernel_compiles(chip, case):
    assert gpu_kernels.compile_case(chip, case)


@pytest.mark.slow
def test_xla_takes_the_call_and_makes_no_decoded_copy():
    matrices = jax.eval_shape(TiledMatrix.of, LAYOUTS["awq"].abstract((8, 4096, 1536)))
    product = GpuBackend(gives_way=False).scaled_grouped_matmul
    compiled = compile_for("h100-1", product, array(BF16, 8, 4096), matrices, array(jnp.int32, 8))
    assert compiled.memory_analysis().temp_size_in_bytes < 4096 * 1536
