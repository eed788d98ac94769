"""TPU code with no TPU: tpu-inference's worker on a CPU, and libtpu's compiler."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from maxtext_vllm.adapters.cli.main import main
from tests.models import slow_unless

COMMAND = Path(sys.executable).with_name("maxtext-vllm")


def llama(hidden, mlp, layers, heads, vocab=128_256, kv_heads=8):
    return {
        "model_type": "llama",
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 131_072,
    }


QWEN = {"model_type": "qwen3_moe", "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8}
GEMMA = {"model_type": "gemma3_text", "head_dim": 128, "sliding_window": 1024}
OSS = {"model_type": "gpt_oss", "head_dim": 64, "num_local_experts": 32, "num_experts_per_tok": 4}
# Each with its slice and its published number of parameters.
MODELS = {
    "small": (llama(1024, 2048, 2, 8, vocab=1024, kv_heads=2), "v6e-4", 20e6),
    "Llama 3.1 8B": (llama(4096, 14_336, 32, 32), "v6e-4", 8.03e9),
    "Qwen3 30B-A3B": (
        llama(2048, 6144, 48, 32, 151_936, 4) | QWEN | {"moe_intermediate_size": 768},
        "v6e-8",
        30.5e9,
    ),
    "Gemma 3 27B": (llama(5376, 21_504, 62, 32, 262_208, 16) | GEMMA, "v5p-8", 27.0e9),
    "gpt-oss 20B": (llama(2880, 2880, 24, 64, 201_088) | OSS, "v5e-4", 20.9e9),
}


def compiled(folder, values, topology, *flags):
    (folder / "config.json").write_text(json.dumps(values))
    command = [COMMAND, "compile", folder, "--topology", topology, "--json", *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout, result.stderr
    return result.returncode, json.loads(result.stdout)


@pytest.mark.parametrize("name", [slow_unless(name == "small", name) for name in MODELS])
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


def test_llama_70b_does_not_fit_one_v5e_chip(tmp_path):
    status, report = compiled(tmp_path, llama(8192, 28_672, 80, 64), "v5e-1")
    assert (status, report["fits"], report["kv_cache_tokens"]) == (1, False, 0)
    assert report["weight_bytes_per_chip"] == pytest.approx(2 * 70.55e9, rel=0.01)


def test_an_unknown_topology_gets_the_list(capsys):
    assert main(["compile", "anything", "--topology", "v6e-3"]) == 2
    assert "v6e-N for N in [1, 4, 8" in capsys.readouterr().err


@pytest.mark.parametrize(
    "checks", ["kernel worker", slow_unless(False, "experts tunix scheduling")]
)
def test_against_tpu_inference(checks):
    command = [sys.executable, "-m", "tests.adapters.tpu.on_cpu", *checks.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-6000:]
