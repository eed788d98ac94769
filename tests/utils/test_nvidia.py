"""What is read of NVIDIA's driver, on simulated GPUs."""

import ctypes
import os
import sys

import jax
import pytest

from maxtext_vllm.adapters.cli.main import main
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.utils import host, nvidia
from tests.helpers.gpus import GIB, H100, MIG_INSTANCES

MIXED = [("GPU-aa11", H100, 80), ("GPU-ab22", "NVIDIA L4", 24), ("GPU-cc33", "NVIDIA GB10", 0)]
DRIVER_MISMATCH = 18


@pytest.mark.parametrize(
    ("visible", "sizes"),
    [("0,1", [80, 24]), ("1, 0", [24, 80]), ("GPU-ab22,GPU-aa", [24, 80]), ("1,-1,0", [24])],
)
def test_memory_is_that_of_the_visible_gpu(visible, sizes, simulate_gpus):
    driver = simulate_gpus(cards=MIXED)
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    assert [nvidia.total_memory(index) / GIB for index in range(len(sizes))] == sizes
    with pytest.raises(ConfigError, match="CUDA_VISIBLE_DEVICES"):
        nvidia.total_memory(len(sizes))
    assert ctypes.c_int.in_dll(driver, "sessions").value == 0, "a fork would inherit NVML"


@pytest.mark.parametrize("visible", ["7", "GPU-a", "GPU-ff", "MIG-ff"])
def test_a_name_that_is_not_of_one_gpu_is_an_error(visible, simulate_gpus):
    simulate_gpus(cards=MIXED)
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    with pytest.raises(ConfigError, match="CUDA_VISIBLE_DEVICES"):
        nvidia.total_memory(0)


@pytest.mark.parametrize("visible", ["0", MIG_INSTANCES[1][0]])
def test_a_mig_instance_has_its_own_size(visible, simulate_gpus):
    simulate_gpus(instances=MIG_INSTANCES)
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    assert nvidia.total_memory(0) == 40 * GIB


def test_an_integrated_gpu_has_the_hosts_memory(simulate_gpus):
    simulate_gpus(cards=MIXED)
    assert nvidia.total_memory(2) == host.memory()[0]


def test_cuda_numbers_gpus_that_differ_as_they_were_measured(simulate_gpus):
    simulate_gpus(cards=MIXED)
    assert nvidia.device_name(1) == "NVIDIA L4"
    assert os.environ["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
    os.environ["CUDA_DEVICE_ORDER"] = "FASTEST_FIRST"
    with pytest.raises(ConfigError, match=r"FASTEST_FIRST.*UUIDs"):
        nvidia.total_memory(1)


@pytest.mark.parametrize("failure", [0, DRIVER_MISMATCH])
def test_falling_back_to_the_cpu_is_an_error(failure, simulate_gpus):
    simulate_gpus(failure=failure)
    nvidia.require_plugin_started("gpu")
    with pytest.raises(ConfigError, match=r"did not start.*\[cuda\].*JAX_PLATFORMS=cpu"):
        nvidia.require_plugin_started("cpu")


def test_a_missing_plugin_is_named(simulate_gpus, monkeypatch, capsys):
    simulate_gpus()
    nvidia.require_plugin_installed()
    for version in 12, 13:
        monkeypatch.setitem(sys.modules, f"jax_cuda{version}_plugin", None)
    with pytest.raises(ConfigError, match=r"missing.*\[cuda\]"):
        nvidia.require_plugin_started("cpu")
    if jax.default_backend() == "cpu":
        assert main(["doctor"]) == 1
        assert "[cuda]" in capsys.readouterr().out


@pytest.mark.parametrize(
    "variables",
    [{"JAX_PLATFORMS": "cpu"}, {"CUDA_VISIBLE_DEVICES": ""}, {"CUDA_VISIBLE_DEVICES": "-1"}],
)
def test_the_cpu_can_be_chosen(variables, simulate_gpus):
    simulate_gpus()
    with pytest.raises(ConfigError):
        nvidia.require_plugin_started("cpu")
    os.environ.update(variables)
    assert not nvidia.expected()
    nvidia.require_plugin_started("cpu")


def test_a_program_can_choose_the_cpu(simulate_gpus):
    simulate_gpus()
    with pytest.raises(ConfigError):
        nvidia.require_plugin_started("cpu")
    jax.config.update("jax_platforms", "cpu")
    nvidia.require_plugin_started("cpu")


def test_a_driver_with_no_card_is_no_gpu(simulate_gpus):
    simulate_gpus(cards=[])
    assert not nvidia.expected()


def test_wsl_with_another_makers_gpu_is_no_gpu(simulate_gpus, monkeypatch, tmp_path):
    simulate_gpus(failure=DRIVER_MISMATCH)
    monkeypatch.setattr(nvidia, "_DRIVER_NODES", ())
    monkeypatch.setattr(nvidia, "_WSL_NODE", tmp_path)
    assert not nvidia.expected()
