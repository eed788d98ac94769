"""A Triton kernel that fails on the device gives way to the plain path, and says so."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxtext_vllm.backends import fused_checks, self_check
from maxtext_vllm.backends.base import Backend
from maxtext_vllm.backends.gpu import backend as gpu_backend
from maxtext_vllm.backends.gpu import trials
from maxtext_vllm.backends.gpu.backend import GpuBackend
from maxtext_vllm.backends.gpu.device import Gpu, KernelError
from maxtext_vllm.backends.select import training_backend
from maxtext_vllm.backends.self_check import Sample
from maxtext_vllm.compat.jax.gpu_topology import GpuHost
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.model.architecture import Latent, MlpConfig, MoeConfig, Norm
from maxtext_vllm.quant.coded import Layout
from maxtext_vllm.sharding import serving_mesh
from tests.helpers.family_rows import ROWS
from tests.helpers.gpu_kernels import attention
from tests.helpers.models import assert_close, random_model, slow_unless
from tests.helpers.quantized import DATA
from tests.helpers.runners import gpu, in_two_chunks, runner_for, serving_on

F32 = jnp.dtype("float32")
MOE = MoeConfig(MlpConfig(64, "silu"), 8, 2)
HEADS = attention(4, 2, 16, qk_norm=True)
LATENT = attention(2, 2, 24, latent=Latent(None, 32, 8, 16, Norm(1e-6)))


@pytest.fixture(autouse=True)
def _no_failures(monkeypatch):
    monkeypatch.setattr(trials, "_failures", {})


@dataclasses.dataclass(frozen=True)
class Faulty(type(gpu())):
    """A GPU on which some kernels do not compile, or give their first result's rows in reverse."""

    wrong: tuple = ()
    refused: tuple = ()

    def run(self, kernel, *arguments, **keywords):
        if kernel.__name__ in self.refused:
            raise KernelError(f"{kernel.__name__} does not compile")
        first, *rest = super().run(kernel, *arguments, **keywords)
        return first[..., ::-1] if kernel.__name__ in self.wrong else first, *rest


def backend_with(**faults):
    return GpuBackend(gpu=Faulty(**vars(gpu()), **faults), device=jax.devices()[0])


def norm(backend):
    x = np.arange(32, dtype=np.float32).reshape(2, 16)
    return jax.jit(functools.partial(backend.add_and_norm, Norm(1e-6)))(x, x, x[0])


@pytest.mark.parametrize(
    ("fault", "cause"), [("wrong", "norm differs"), ("refused", "does not compile")]
)
def test_it_is_tried_as_a_program_is_traced_and_warns_once(fault, cause, log):
    backend = backend_with(**{fault: ("residual_norm",)})
    for _ in range(2):
        np.testing.assert_array_equal(norm(backend), norm(Backend()))
    (message,) = log.messages
    assert "residual and its norm failed" in message and cause in message


def test_one_that_passes_is_used_in_silence(log):
    backend = backend_with()
    x = jnp.ones((2, 16))
    traced = jax.make_jaxpr(functools.partial(backend.add_and_norm, Norm(1e-6)))(x, x, x[0])
    assert "rsqrt" not in str(traced) and not log.messages


FLOATS = Sample.like(None, 2048, 768)
INT4 = Sample.like(Layout("int4", 32, F32, has_zeros=True), 2880, 2880)
FP8 = Sample.like(Layout("fp8", 96, F32, input_block=96), 96, 2048)
CHECKS = {
    "position_heads": lambda check: fused_checks.position_and_write(
        check, HEADS, Norm(1e-6), check.backend.paged_attention(HEADS, F32, 16, None)
    ),
    "tree_attention": lambda check: fused_checks.latent_prefill(
        check, LATENT, check.backend.paged_attention(LATENT, F32, 16, None)
    ),
    "top_experts": lambda check: fused_checks.route(check, MOE),
    "expand": fused_checks.lora_matmul,
    "product, of experts": lambda check: fused_checks.mix_experts(check, MOE, (FLOATS, INT4), 5, 4),
    "product, gated": lambda check: fused_checks.gated_matmul(check, "silu", FLOATS, 8),
    "product, quantized": lambda check: self_check.scaled_matmul(check, INT4, 8),
    "product, rounded": lambda check: self_check.scaled_matmul(check, FP8, 8),
}


@pytest.mark.parametrize("name", [slow_unless(name == "top_experts", name) for name in CHECKS])
def test_each_check_passes_the_kernel_and_catches_a_wrong_one(name):
    def check(**faults):
        strict = dataclasses.replace(backend_with(**faults), gives_way=False)
        CHECKS[name](self_check.SelfCheck(strict, F32, jax.devices()[0], "X"))

    check()
    with pytest.raises(ConfigError, match="differs"):
        check(wrong=(name.partition(",")[0],))


@pytest.mark.slow
def test_a_model_is_served_right_when_every_kernel_fails(log, tmp_path):
    """It has two layers, since a deeper one magnifies float32's rounding past the tolerance."""
    layers = {"full_attention_interval": 2, "num_hidden_layers": 2}
    folder = random_model(tmp_path, "qwen3_next", **ROWS["qwen3_next"] | layers)
    names = "residual_norm", "position_heads", "top_experts", "product", "convolve"
    with serving_on(backend_with(refused=names)):
        runner = runner_for(folder, quantization="int8")
        found = in_two_chunks(runner)
    assert runner.backend.decodes_matrices
    assert_close(found, in_two_chunks(runner_for(folder, quantization="int8")), 2e-5)
    assert sum("slower code" in message for message in log.messages) == 7


@pytest.mark.slow
def test_the_setting_chooses_the_kernels_and_a_jax_without_pallas_gets_the_ports(monkeypatch):
    (absent,) = GpuHost.named("h100-1").devices()
    assert training_backend(absent) == GpuBackend(gpu=Gpu(), kernels="auto", device=None)
    for kernels in "triton", "pallas":
        monkeypatch.setenv("MAXTEXT_VLLM_GPU_ATTENTION", kernels)
        assert training_backend(absent).kernels == kernels
    monkeypatch.delenv("MAXTEXT_VLLM_GPU_ATTENTION")
    monkeypatch.setattr(gpu_backend, "has_pallas", lambda: False)
    assert training_backend(absent).kernels == "triton"


def exact(folder, **keys):
    return in_two_chunks(runner_for(folder, **keys, quantize_activations=False))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fp8-block-moe", "awq"])
def test_every_check_that_a_quantized_model_asks_for_passes(name, log):
    """Each is made for the shapes and tiles at hand, within the trace of a sharded layer."""
    with serving_on(backend_with()):
        mesh = serving_mesh(tensor=min(jax.device_count(), 2))
        runner = runner_for(DATA / name, mesh=mesh, quantize_activations=False)
    assert_close(in_two_chunks(runner), exact(DATA / name))
    assert not trials._failures
