"""vLLM on simulated GPUs. CUDA is not simulated, so an engine gets as far as starting JAX."""

import os
import re
import subprocess
import sys

import pytest
from jaxlib import xla_client
from vllm import EngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext

from maxtext_vllm.adapters.vllm.config import gpus
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.utils import nvidia
from tests.helpers import servers
from tests.helpers.gpus import FOUR_H100S, H100, MIG_INSTANCES, machine_variables
from tests.helpers.models import slow_unless

FRACTIONS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
without_real_gpu = pytest.mark.skipif(nvidia.has_device_node(), reason="CUDA would start")


def pool_gib():
    """By JAX's own reading of the variables."""
    return 80 * xla_client.generate_pjrt_gpu_plugin_options()["memory_fraction"]


@pytest.mark.parametrize(
    ("share", "count", "gib"), [(0.3, 1, 23), (0.3, 2, 22.5), (1, 1, 79), (None, 1, 72.6)]
)
def test_the_pool_is_the_share_less_what_cuda_takes(share, count, gib, simulate_gpus):
    simulate_gpus()
    gpus.limit_memory(share, count)
    assert pool_gib() == pytest.approx(gib, abs=0.01)
    assert FRACTIONS[1] not in os.environ


@pytest.fixture(autouse=True)
def _no_pool_yet(monkeypatch):
    monkeypatch.setattr(gpus, "_pool_share", 1.0)


def test_an_engine_takes_all_of_its_own_pool_and_a_share_of_a_trainers(simulate_gpus):
    simulate_gpus()
    assert gpus.share_of_pool(0.3) == 0.3
    gpus.limit_memory(0.3, 1)
    assert [gpus.share_of_pool(share) for share in (0.15, 0.3, 0.9)] == [0.5, 1, 1]


def test_a_share_too_small_for_cuda_is_refused(simulate_gpus):
    simulate_gpus()
    with pytest.raises(ConfigError, match="Raise it"):
        gpus.limit_memory(0.01, 1)


@pytest.mark.parametrize("name", FRACTIONS)
@pytest.mark.parametrize(
    ("share", "gib", "warns"), [(0.92, 40, False), (0.5, 39, False), (0.3, 23, True)]
)
def test_the_users_own_fraction(name, share, gib, warns, simulate_gpus, log):
    simulate_gpus()
    os.environ[name] = "0.5"
    gpus.limit_memory(share, 1)
    assert pool_gib() == pytest.approx(gib, abs=0.01)
    assert (f"overrides {name}=0.5" in log.text) == warns


def server_defaults():
    defaults = EngineArgs.get_batch_defaults(world_size=1)
    return tuple(default[UsageContext.OPENAI_API_SERVER] for default in defaults)


@pytest.mark.parametrize(
    ("name", "defaults"), [(H100, (8192, 1024)), ("NVIDIA A100-SXM4-80GB", (2048, 256))]
)
def test_vllm_takes_the_cards_defaults(name, defaults, simulate_gpus):
    simulate_gpus(cards=[("GPU-aa", name, 80)])
    assert current_platform.get_device_name() == name
    assert server_defaults() == defaults
    os.environ["JAX_PLATFORMS"] = "cpu"
    assert server_defaults() == (2048, 256)


def test_the_front_end_refuses_a_missing_plugin(simulate_gpus, tiny_llama, monkeypatch):
    simulate_gpus()
    for version in 12, 13:
        monkeypatch.setitem(sys.modules, f"jax_cuda{version}_plugin", None)
    with pytest.raises(ValueError, match=r"\[cuda\]"):
        EngineArgs(model=str(tiny_llama)).create_engine_config()


def test_device_ids_are_refused_once_jax_has_started(simulate_gpus):
    simulate_gpus()
    gpus.select_gpus([0], 1, None)
    with pytest.raises(ConfigError, match="device_indexes"):
        gpus.select_gpus([2], 1, None)
    assert "CUDA_VISIBLE_DEVICES" not in os.environ


UUIDS = [uuid for uuid, _, _ in FOUR_H100S]
MIG_NAMES = [uuid for uuid, _, _ in MIG_INSTANCES]
REPLICAS = "--data-parallel-size 2 --api-server-count 1"
INDEXES = '--additional-config {"sharding":{"sharding_strategy":{"device_indexes":[3,1]}}}'
# Flags, CUDA_VISIBLE_DEVICES, and what JAX may be started with.
STARTS = {
    "one of four": ("", None, {"0 0.2875"}),
    "MIG replicas": (REPLICAS, MIG_NAMES, {f"{name} 0.2750" for name in MIG_NAMES}),
    "UUID replicas": (
        f"{REPLICAS} --tensor-parallel-size 2",
        UUIDS,
        {f"{','.join(pair)} 0.2812" for pair in (UUIDS[:2], UUIDS[2:])},
    ),
    "device ids": ("--device-ids 2", UUIDS, {f"{UUIDS[2]} 0.2875"}),
    "device indexes": (INDEXES, None, {"3,1 0.2812"}),
}


@without_real_gpu
@pytest.mark.parametrize(
    "case", [slow_unless(False, case, in_ci=case == "UUID replicas") for case in STARTS]
)
def test_what_a_server_starts_jax_with(case, tiny_llama, tmp_path):
    """This also fails if an import starts JAX, which would then take its own default share."""
    flags, visible, expected = STARTS[case]
    variables = machine_variables(tmp_path, instances=MIG_INSTANCES if "MIG" in case else ())
    if visible:
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(visible)
    flags = ["--gpu-memory-utilization", "0.3", *flags.split()]
    with servers.serving(
        tiny_llama, tmp_path, *flags, environment=variables, ready=False
    ) as server:
        assert server.process.wait(300)
    assert set(re.findall(r"\d+ cuda (.*)", server.watched)) == expected
    assert '".[cuda]"' in server.log


@pytest.mark.slow
@without_real_gpu
def test_decode_with_vllm_sets_its_share_before_it_starts_jax(tiny_llama, tmp_path):
    call = f"decode_with_vllm(hf_model_name={str(tiny_llama)!r}, gpu_memory_utilization=0.3)"
    result = subprocess.run(
        [sys.executable, "-c", f"from maxtext_vllm import decode_with_vllm; {call}"],
        env=servers.watched_environment(tmp_path) | machine_variables(tmp_path),
        capture_output=True,
        text=True,
    )
    assert '".[cuda]"' in result.stderr
    assert "cuda None 0.2875" in (tmp_path / "watch.log").read_text()


@pytest.mark.slow
def test_hidden_gpus_leave_a_quiet_server_on_the_cpu(tiny_llama, tmp_path):
    variables = machine_variables(tmp_path) | {"CUDA_VISIBLE_DEVICES": ""}
    with servers.serving(tiny_llama, tmp_path, "--enforce-eager", environment=variables) as server:
        assert server.complete(prompt="w7", max_tokens=1)
        assert "Traceback" not in server.log
