"""TPU code with no TPU: tpu-inference's worker on a CPU, and libtpu's compiler."""

import importlib.util
import json
import os
import subprocess
import sys
from unittest import mock

import pytest

from maxtext_vllm.adapters.cli.main import main
from maxtext_vllm.adapters.vllm.config import tpus
from maxtext_vllm.adapters.vllm.distributed import ray_executor
from maxtext_vllm.adapters.vllm.environment import uses_tpu_inference
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.utils import host
from tests.helpers import published
from tests.helpers.checks import run_checks
from tests.helpers.models import slow_unless
from tests.helpers.published import compiled

needs_libtpu = pytest.mark.skipif(
    not importlib.util.find_spec("libtpu"), reason="libtpu is not installed: ./run --libtpu"
)

# Each with its slice and its published number of parameters.
MODELS = {
    "small": (published.SMALL, "v6e-4", 20e6),
    "Llama 3.1 8B": (published.LLAMA_8B, "v6e-4", 8.03e9),
    "Llama 3.1 70B": (published.LLAMA_70B, "tpu7x-8", 70.55e9),
    "Qwen3 30B-A3B": (published.QWEN_30B, "v6e-8", 30.5e9),
    "Gemma 3 27B": (published.GEMMA_27B, "v5p-8", 27.0e9),
    "gpt-oss 20B": (published.GPT_OSS_20B, "v5e-4", 20.9e9),
    "Qwen 3.5 35B-A3B": (published.QWEN_35B, "v6e-8", 34.66e9),
    "Gemma 4 31B": (published.GEMMA_31B, "v6e-8", 30.7e9),
}


@needs_libtpu
@pytest.mark.parametrize(
    "name", [slow_unless(name == "small", name, in_ci=False) for name in MODELS]
)
def test_the_tpu_compiler_accepts_the_steps(name, tmp_path):
    values, topology, parameters = MODELS[name]
    flags = ["--max-num-batched-tokens", "16", "--max-model-len", "256"] if name == "small" else []
    status, report = compiled(tmp_path, values, topology, *flags)
    print(report)
    assert status == 0 and report["fits"]
    assert report["pallas_attention"] and report["cache_updated_in_place"]
    assert report["working_bytes_per_chip"] < 2 * 2**30
    share = report["weight_bytes_per_chip"] * report["chips"] / (2 * parameters)
    assert 0.99 < share < 1.06


@needs_libtpu
@pytest.mark.parametrize(
    "name", [slow_unless(False, name, in_ci=False) for name in ("DEEPSEEK_V3_FP8", "KIMI_K2_FP8")]
)
def test_the_largest_models_fit_a_pod(name, tmp_path):
    keys = "enable_expert_parallel=true", "enable_dp_attention=true"
    status, report = compiled(tmp_path, getattr(published, name), "v6e-64", *keys)
    print(report)
    assert (status, report["hosts"], report["attention_groups"]) == (0, 16, 64)
    assert report["pallas_attention"] and report["cache_updated_in_place"]


@needs_libtpu
def test_llama_70b_does_not_fit_one_v5e_chip(tmp_path):
    status, report = compiled(tmp_path, published.LLAMA_70B, "v5e-1")
    assert (status, report["fits"], report["kv_cache_tokens"]) == (1, False, 0)
    assert report["weight_bytes_per_chip"] == pytest.approx(2 * 70.55e9, rel=0.01)


def test_an_unknown_topology_gets_the_list(capsys):
    assert main(["compile", "anything", "--topology", "v6e-3"]) == 2
    error = capsys.readouterr().err
    assert "v6e-N for N in [1, 4, 8" in error and "h100-N" in error
    assert "v4-N for N in [8, 16" in error and "tpu7x-N for N in [8, 16" in error


def test_with_no_libtpu_the_error_names_it(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(published.SMALL))
    hidden = "import sys; sys.modules['libtpu'] = None"
    program = f"{hidden}; from maxtext_vllm.adapters.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "compile", tmp_path, "--topology", "v6e-4"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert "./run --libtpu" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    "checks",
    [
        slow_unless(False, "lowering"),
        slow_unless(False, "worker experts tunix scheduling"),
        slow_unless(False, "published_shapes speculation chips_and_formats"),
        slow_unless(False, "vision_models"),
        slow_unless(False, "sparse_models", in_ci=False),
        slow_unless(False, "pod", in_ci=False),
        slow_unless(False, "windows", in_ci=False),
    ],
)
def test_against_tpu_inference(checks):
    run_checks("tests.adapters.tpu.on_cpu", checks)


@pytest.mark.parametrize(
    "checks",
    [
        slow_unless(False, "choice_of_worker gemma3_after_a_prefix_hit"),
        slow_unless(False, "gemma4_with_shared_kv", in_ci=False),
        slow_unless(False, "features rollouts", in_ci=False),
        slow_unless(False, "replicas", in_ci=False),
    ],
)
def test_our_worker(checks):
    run_checks("tests.adapters.tpu.our_worker", checks)


@pytest.fixture
def pci_bus(tmp_path, monkeypatch):
    """Gives a function that puts four TPU chips there, beside a network card of the same maker."""

    def install(kind, functions):
        cards = {f"0000:00:0{n}.{f}": kind for n in range(4) for f in range(functions)}
        for address, device in (cards | {"0000:00:09.0": "0x0042"}).items():
            (tmp_path / address).mkdir()
            (tmp_path / address / "vendor").write_text("0x1ae0\n")
            (tmp_path / address / "device").write_text(f"{device}\n")

    monkeypatch.setattr(host, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(os, "environ", {})
    return install


def test_under_ray_a_tpu7x_chip_counts_as_two_devices(pci_bus, monkeypatch):
    pci_bus("0x0076", 2)
    node = {"NodeID": "here", "Resources": {"TPU": 4.0}}
    ray = mock.Mock(nodes=lambda: [node])
    ray.get_runtime_context().get_node_id.return_value = "here"
    monkeypatch.setattr(ray_executor, "ray", ray)
    assert ray_executor._bundles(16) == ({"TPU": 4}, 2)


@pytest.mark.parametrize(
    ("kind", "functions", "listed", "devices", "chips"),
    [
        ("0x006f", 1, "", 2, "2,3"),
        ("0x0062", 1, "1,3", 1, "3"),
        ("0x0076", 2, "", 4, "2,3"),
        ("0x0076", 2, "", 1, "1"),
    ],
    ids=["v6e", "v5p", "TPU7x", "half a TPU7x"],
)
def test_the_second_replica_gets_chips_of_its_own(kind, functions, listed, devices, chips, pci_bus):
    pci_bus(kind, functions)
    os.environ["TPU_VISIBLE_CHIPS"] = listed
    assert host.on_tpu() and not uses_tpu_inference()
    with pytest.raises(ConfigError, match=r"5 replicas .* Lower --data-parallel-size"):
        tpus.select_chips(4, devices)
    tpus.select_chips(1, devices)
    assert os.environ["TPU_VISIBLE_CHIPS"] == chips
    assert os.environ["TPU_CHIPS_PER_PROCESS_BOUNDS"] == f"1,{len(chips.split(','))},1"
    assert os.environ["TPU_PROCESS_ADDRESSES"] == f"localhost:{8476 + int(chips[0])}"
