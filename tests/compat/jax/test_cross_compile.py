"""Each patch works, and is still needed: the abstract mesh alone does not do its job."""

import jax
import jax.numpy as jnp
import pytest

from maxtext_vllm.compat.jax.cross_compile import as_if_on
from tests.helpers.deviceless import compile_for, gpu_mesh

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs absent devices")


def test_tokamax_needs_the_default_device():
    from tokamax._src import gpu_utils

    mesh = gpu_mesh("h100-1")
    with as_if_on(mesh):
        assert gpu_utils.is_sm90()
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        assert not gpu_utils.is_sm90()


def test_tokamax_needs_the_default_backend():
    from tokamax._src.precision import to_dot_algorithm_preset

    def algorithm():
        return to_dot_algorithm_preset(jnp.float32, jnp.float32, jax.lax.Precision.DEFAULT)

    mesh = gpu_mesh("h100-1")
    with as_if_on(mesh):
        assert algorithm() == jax.lax.DotAlgorithmPreset.TF32_TF32_F32
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        assert algorithm() != jax.lax.DotAlgorithmPreset.TF32_TF32_F32


def test_tpu_inference_needs_the_devices():
    from tpu_inference.kernels.megablox.common import tpu_kind

    mesh = gpu_mesh("h100-1")
    with as_if_on(mesh):
        assert "H100" in tpu_kind()
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        assert tpu_kind() == "cpu"


def test_the_host_can_still_be_asked_for():
    with as_if_on(gpu_mesh("h100-1")):
        assert jax.devices("cpu")[0].platform == "cpu"


def test_a_mosaic_kernel_compiles():
    import tokamax

    def grouped(*arguments):
        return tokamax.ragged_dot(*arguments, implementation="mosaic_gpu")

    rows = jax.ShapeDtypeStruct((256, 256), jnp.bfloat16)
    kernels = jax.ShapeDtypeStruct((4, 256, 256), jnp.bfloat16)
    sizes = jax.ShapeDtypeStruct((4,), jnp.int32)
    assert "mosaic_gpu" in compile_for("h100-1", grouped, rows, kernels, sizes).as_text()
