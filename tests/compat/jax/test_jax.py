"""Each test shows the fault that a patch of JAX or Qwix is for. When one fails, drop the patch."""

import inspect
import subprocess
import sys
from pathlib import Path

import jax
import jax.extend.backend
import numpy as np
import pytest
import qwix
from flax import nnx
from jax._src import lru_cache
from jax._src.mesh import thread_resources
from jax.sharding import Mesh

from maxtext_vllm.compat.jax.ambient_mesh import no_ambient_mesh
from maxtext_vllm.compat.jax.start import jax_has_started
from maxtext_vllm.compat.qwix import rules as qwix_rules
from maxtext_vllm.utils import nvidia
from tests.helpers import ROOT, gpus, servers

# JAX then starts libtpu too, if it is installed, and that must not ask a metadata server.
ANY_PLATFORM = {
    "JAX_PLATFORMS": "",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_NAME": "none",
    "TPU_ACCELERATOR_TYPE": "none",
    "TPU_WORKER_ID": "0",
}


def test_ambient_mesh():
    from tunix.rl import rl_cluster

    assert "enter_context(self.r2m[role])" in inspect.getsource(rl_cluster)
    traces = []
    program = jax.jit(lambda: traces.append(1))
    program()
    with Mesh(np.array(jax.devices()[:1]), ("x",)):
        with no_ambient_mesh():
            program()
        assert len(traces) == 1
        with jax.set_mesh(None):
            program()
        assert len(traces) == 2
        assert not thread_resources.env.physical_mesh.empty


def test_damaged_cache(tmp_path):
    cache = lru_cache.LRUCache(str(tmp_path), max_size=-1)
    cache.put("key", b"damaged")
    cache.put("key", b"sound")
    assert (tmp_path / "key-cache").read_bytes() == b"damaged"


def test_jax_start():
    assert not [name for name in dir(jax.extend.backend) if "initialized" in name]
    jax.devices()
    assert jax_has_started()


def test_qwix_rules():
    provider = qwix.LoraProvider(module_path=".*", rank=2, alpha=6.5)
    layer = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    adapted = qwix.apply_lora_to_model(layer, provider, np.ones((1, 4), "f"), rngs=nnx.Rngs(0))
    state = nnx.state(adapted)
    assert "kernel_lora_a" in state
    assert not [v for _, v in nnx.to_flat_state(state) if "alpha" in str(v.get_metadata())]
    (found,) = qwix_rules.providers([adapted])
    assert qwix_rules.matmul_rule(found, adapted).alpha == 6.5


def start_jax(folder, first="", **variables):
    """Gives whether the CUDA plugin registered, and what was logged."""
    script = f"""{first}
import jax
assert jax.default_backend() == "cpu"
print("cuda" in jax._src.xla_bridge._backend_factories)"""
    variables = servers.watched_environment(folder) | ANY_PLATFORM | variables
    result = subprocess.run(
        [sys.executable, "-c", script], env=variables, capture_output=True, text=True, check=True
    )
    return result.stdout.strip() == "True", result.stderr


@pytest.mark.skipif(nvidia.has_device_node(), reason="CUDA would start")
def test_idle_cuda_plugin(tmp_path):
    registered, log = start_jax(tmp_path)
    assert not registered
    assert "Traceback" in log
    registered, log = start_jax(tmp_path, "import jax, maxtext_vllm")
    assert registered
    assert "cuda" not in log.lower()


@pytest.mark.skipif(nvidia.has_device_node(), reason="CUDA would start")
@pytest.mark.skipif(Path(sys.prefix) != ROOT / ".venv", reason="./run would install")
def test_run_keeps_the_plugin_quiet_without_our_package(tmp_path):
    command = [ROOT / "run", "python", "-c", "import jax; jax.devices()"]
    variables = servers.watched_environment(tmp_path) | ANY_PLATFORM
    result = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    assert "cuda" not in result.stderr.lower()


@pytest.mark.skipif(nvidia.has_device_node(), reason="CUDA would start")
@pytest.mark.parametrize("visible", ["", "0"])
def test_the_plugins_failure_is_logged_only_for_a_visible_gpu(visible, tmp_path):
    machine = gpus.machine_variables(tmp_path)
    _, log = start_jax(tmp_path, "import maxtext_vllm", CUDA_VISIBLE_DEVICES=visible, **machine)
    assert ("Traceback" in log) == ("NVIDIA GPU" in log) == bool(visible)


def test_pallas_still_overflows_its_offsets_into_bytes_beyond_2_gib(monkeypatch, capsys):
    from jax._src.pallas.triton import lowering
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import triton

    from maxtext_vllm.compat.jax import triton_offsets

    def offsets_are_wide():
        def last_row(array_ref, row_ref):
            row_ref[...] = array_ref[3 * 2**20 - 1]

        row = jax.ShapeDtypeStruct((1024,), "int8")
        call = pl.pallas_call(last_row, row, compiler_params=triton.CompilerParams(), debug=True)
        device = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", None, "cuda")
        mesh = jax.sharding.AbstractMesh((1,), ("x",), abstract_device=device)
        with jax.sharding.use_abstract_mesh(mesh):
            traced = jax.jit(call).trace(row.update(shape=(3 * 2**20, 1024)))
            traced.lower(lowering_platforms=("cuda",))
        return "xi64>" in capsys.readouterr().out

    triton_offsets.widen_for_bytes()
    assert offsets_are_wide()
    unpatched = lowering._compute_offsets_from_indices.__wrapped__
    monkeypatch.setattr(lowering, "_compute_offsets_from_indices", unpatched)
    assert not offsets_are_wide()


def test_orbax_checksums():
    from orbax.checkpoint._src.serialization import tensorstore_utils

    (sharding,) = tensorstore_utils._build_zarr3_metadata((2,), (2,), True)["codecs"]
    bytes_, zstd = sharding["configuration"]["codecs"]
    assert (bytes_["name"], zstd) == ("bytes", {"name": "zstd", "configuration": {"level": 3}})


def test_gloo_address():
    names = inspect.signature(jax.distributed.initialize).parameters
    assert [name for name in names if "address" in name or "host" in name] == [
        "coordinator_address",
        "coordinator_bind_address",
    ]
