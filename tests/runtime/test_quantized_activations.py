"""Who gets 8-bit activations: those who ask, and checkpoints that were made for them."""

import dataclasses
import json

import jax.numpy as jnp
import numpy as np
import pytest

from maxtext_vllm.backends.base import Backend
from maxtext_vllm.backends.cpu import library
from maxtext_vllm.backends.cpu.backend import CpuBackend
from maxtext_vllm.backends.gpu.backend import GpuBackend
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families.common.quantization import read_scheme
from maxtext_vllm.sharding import serving_mesh
from tests.helpers.models import assert_close
from tests.helpers.quantized import DATA
from tests.helpers.runners import gpu, in_two_chunks, runner_for, serving_on

GPU = GpuBackend(gpu=gpu(), gives_way=False)


@dataclasses.dataclass(frozen=True)
class Twin(Backend):
    """Plain XLA, which rounds activations where another back end would."""

    like: Backend = GPU

    def input_block(self, layout, depth, dtype):
        return self.like.input_block(layout, depth, dtype)


def logits(name, backend, **keys):
    with serving_on(backend):
        return in_two_chunks(runner_for(DATA / name, **keys))


def gap(a, b):
    return np.sqrt(np.mean((a - b) ** 2)) / b.std()


def scheme(weights, activations):
    group = {"weights": weights | {"strategy": "channel"}, "input_activations": activations}
    config = {"format": "int-quantized", "config_groups": {"group_0": group}}
    return config | {"quant_method": "compressed-tensors"}


INT8, FP8 = {"type": "int", "num_bits": 8}, {"type": "float", "num_bits": 8}


@pytest.mark.parametrize(
    ("config", "codes"),
    [
        ({"quant_method": "fp8", "activation_scheme": "static"}, {"fp8"}),
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, set()),
        ({"quant_method": "gptq", "bits": 8}, set()),
        (scheme(INT8, INT8), {"int8"}),
        (scheme(FP8, FP8), {"fp8"}),
        (scheme(INT8 | {"num_bits": 4}, INT8), {"int4"}),
        (scheme(INT8, None), set()),
        (scheme(INT8, FP8), set()),
        (scheme(INT8, INT8 | {"symmetric": False}), set()),
        (json.loads((DATA / "mixed/config.json").read_text())["quantization_config"], set()),
    ],
)
def test_a_config_says_which_weights_were_made_for_them(config, codes):
    assert read_scheme({"quantization_config": config}).rounds_input == codes


@pytest.mark.slow
@pytest.mark.parametrize("tensor", [1, 2])
def test_such_a_checkpoint_gets_them_on_a_gpu_unless_they_are_turned_off(tensor):
    mesh = serving_mesh(tensor=tensor)
    exact = logits("fp8-tensor", Backend(), mesh=mesh)
    rounded = logits("fp8-tensor", Twin(), mesh=mesh)
    assert 1e-3 < gap(rounded, exact) < 0.2
    # A number that is near a tie may go either way, and then later ones follow.
    assert gap(logits("fp8-tensor", GPU, mesh=mesh), rounded) < gap(rounded, exact) / 2
    assert_close(logits("fp8-tensor", Twin(), mesh=mesh, quantize_activations=False), exact)


@pytest.mark.parametrize(("name", "keys"), [("awq", {}), ("int4", {"quantization": "int8"})])
def test_a_cpu_gives_them_when_asked_or_says_that_it_cannot(name, keys):
    if not library.has_byte_dots():
        with pytest.raises(ConfigError, match="no product of 8-bit activations"):
            runner_for(DATA / name, quantize_activations=True, **keys)
        return
    exact = in_two_chunks(runner_for(DATA / name, **keys))
    rounded = in_two_chunks(runner_for(DATA / name, quantize_activations=True, **keys))
    assert 1e-4 < gap(rounded, exact) < 0.05


def test_asking_where_they_cannot_be_had_names_the_remedy(tiny_llama):
    with pytest.raises(ConfigError, match="Set quantization to int8 or fp8"):
        runner_for(tiny_llama, quantize_activations=True)
    with serving_on(GPU), pytest.raises(ConfigError, match=r"int4 weights of decoder.*Unset it"):
        runner_for(DATA / "awq", quantize_activations=True)


@pytest.mark.parametrize("tokens", [1, 5])
def test_an_int8_head_on_a_cpu_keeps_its_input_to_fifteen_bits(tokens):
    random = np.random.default_rng(0)
    x = random.normal(size=(8, 128)).astype(np.float32)
    x[:, ::32] *= 20  # An outlier in each block.
    x[0, 32:64] = 0
    method = CpuBackend().linear_method(int8=True, rounds_input=True)
    table = method.prepare_table(jnp.asarray(random.normal(size=(96, 128)), jnp.float32))
    exact = x[:tokens] @ np.asarray(method.lookup(table, jnp.arange(96))).T
    (found,) = method.matmul(jnp.asarray(x), table, [96], jnp.asarray(tokens), in_float32=True)
    assert np.abs(found[:tokens] - exact).max() < 1e-4 * np.abs(exact).max()
