"""TPU code with no TPU: tpu-inference's worker on a CPU, and libtpu's compiler."""

import importlib.util
import json
import subprocess
import sys

import pytest

from maxtext_vllm.adapters.cli.main import main
from tests import published
from tests.models import slow_unless
from tests.published import compiled

needs_libtpu = pytest.mark.skipif(
    not importlib.util.find_spec("libtpu"), reason="libtpu is not installed: ./run --libtpu"
)

# Each with its slice and its published number of parameters.
MODELS = {
    "small": (published.SMALL, "v6e-4", 20e6),
    "Llama 3.1 8B": (published.LLAMA_8B, "v6e-4", 8.03e9),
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
        "lowering",
        slow_unless(False, "kernel fallback worker experts tunix scheduling"),
        slow_unless(False, "published_shapes speculation"),
        slow_unless(False, "pod", in_ci=False),
    ],
)
def test_against_tpu_inference(checks):
    command = [sys.executable, "-m", "tests.adapters.tpu.on_cpu", *checks.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-6000:]
