"""Attention over prefix trees: each kernel against the plain twin, and that against sequences."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

from maxtext_vllm.backends import self_check
from maxtext_vllm.backends.base import Backend
from maxtext_vllm.backends.cpu.backend import CpuTrainingBackend
from maxtext_vllm.backends.gpu.backend import GpuBackend
from maxtext_vllm.backends.gpu.device import Gpu
from maxtext_vllm.backends.gpu.kernels.tree_attention import _blocks_that_meet
from maxtext_vllm.backends.tree_attention import Reach
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.model.layers.dense_context import DenseContext
from tests.helpers import flash_cases
from tests.helpers.deviceless import compile_for
from tests.helpers.flash_cases import SPLASH, Case, assert_equals_twin
from tests.helpers.models import slow_unless
from tests.helpers.runners import ON_GPU, gpu
from tests.helpers.sass import CHIPS

CASES = {
    "llama": Case("trees", length=384, dim=128),
    "gpt-oss": Case("trees", length=256, window=20, sinks=True),
    "gemma 2": Case("trees", length=256, dim=256, window=40, soft_cap=2.0),
    "deepseek": Case("trees", length=256, heads=2, dim=192, value_dim=128),
    "odd sizes": Case("trees", length=128, heads=3, kv_heads=1, dim=7, value_dim=5),
    "gemma 4": Case("trees", length=640, rows=1, heads=2, kv_heads=1, dim=512, window=200),
}
CPU = CpuTrainingBackend().dense_attention
GPU = GpuBackend(gpu=gpu(), gives_way=False).dense_attention
off_gpu = pytest.mark.skipif(ON_GPU, reason="needs no GPU, and would spend its time")


def cases(*quick):
    return [slow_unless(name in quick, name) for name in CASES]


@off_gpu
@pytest.mark.parametrize("name", CASES)
def test_the_cpu_kernel(name):
    assert CpuTrainingBackend().tree_kernel()
    assert_equals_twin(CPU, CASES[name], jnp.float32)


@pytest.mark.parametrize("name", cases("gpt-oss", "gemma 2"))
def test_the_gpu_kernel(name):
    assert_equals_twin(GPU, CASES[name], jnp.float32)


@pytest.mark.parametrize("attention", [GPU] if ON_GPU else [CPU, GPU])
def test_bfloat16(attention):
    assert_equals_twin(attention, CASES["llama"], jnp.bfloat16)


@off_gpu
@pytest.mark.parametrize("name", [slow_unless(False, name) for name in ("gpt-oss", "deepseek")])
def test_the_tpu_path_interpreted(name, interpreted):
    assert_equals_twin(SPLASH, CASES[name], jnp.float32)


@off_gpu
def test_it_lowers_for_a_tpu():
    assert "tpu_custom_call" in flash_cases.lowered_for_tpu(CASES["gpt-oss"], jnp.bfloat16, (2, 4))


def test_with_no_kernel():
    assert_equals_twin(Backend().dense_attention, CASES["gpt-oss"], jnp.float32)


@pytest.mark.parametrize("attention", [GPU] if ON_GPU else [CPU, GPU])
def test_chunked_attention(attention):
    case = CASES["odd sizes"]
    config = dataclasses.replace(case.config, chunk=12)
    q, k, v, _, batch, _ = case.inputs(jnp.float32)
    expected, _ = DenseContext(batch, Backend()).attend(config, q, k, v, None, None)
    np.testing.assert_allclose(attention(config, q, k, v, None, batch), expected, atol=1e-5)


@off_gpu
def test_one_row_is_split_by_heads():
    mesh = Mesh(np.reshape(jax.devices()[:8], (4, 2)), ("fsdp", "tp"))
    case = Case("trees", length=128, rows=1, heads=8, sinks=True)
    place = functools.partial(flash_cases.on_mesh, mesh)
    assert_equals_twin(CPU, case, jnp.float32, place)


def test_the_gpu_kernel_passes_over_other_samples():
    tokens = np.arange(2048 + 8 * 1024)[None]
    sample, offset = np.divmod(tokens - 2048, 1024)
    ends = np.where(sample < 0, tokens.size, 2048 + 1024 * (sample + 1))
    positions = np.where(sample < 0, tokens, 2048 + offset)
    visited = _blocks_that_meet(Reach(ends, positions, 0 * ends), 128, 64).sum() * 128 * 64
    assert 1 < visited / (positions + 1).sum() < 1.05


@off_gpu
@pytest.mark.parametrize("topology", ["h100-1", slow_unless(False, "a100-1", in_ci=False)])
@pytest.mark.parametrize("name", [slow_unless(False, name, name == "llama") for name in CASES])
def test_it_compiles_for_a_gpu(name, topology):
    case = CASES[name]
    backend = GpuBackend(gpu=Gpu(*CHIPS[topology[:4]]), gives_way=False)
    run = flash_cases.with_gradients(backend.dense_attention, case.config)
    assert "tree_attention_dkv" in compile_for(topology, run, *case.shapes(jnp.bfloat16)).as_text()


def test_the_check_at_start_up_catches_a_wrong_kernel():
    @dataclasses.dataclass(frozen=True)
    class Leaking(CpuTrainingBackend):
        def dense_attention(self, config, q, k, v, sinks, batch):
            trees = batch.trees._replace(ends=batch.trees.ends + 9)
            return super().dense_attention(config, q, k, v, sinks, batch._replace(trees=trees))

    def check(backend):
        on_cpu = self_check.SelfCheck(backend, jnp.dtype("float32"), jax.devices("cpu")[0], "X")
        self_check.dense_attention(on_cpu, CASES["gpt-oss"].config, trees=True)

    check(CpuTrainingBackend())
    with pytest.raises(ConfigError, match="flash attention differs"):
        check(Leaking())
