"""The GPU's benchmarks, on a CPU and in small, so that they work when a GPU is at hand."""

import json
import subprocess
import sys

import pytest

from benchmarks.gpu import models
from benchmarks.gpu.floor import Case, Hardware, floor
from tests.helpers import ROOT

SMALL = {"max_model_len": 2048, "max_num_seqs": 2, "num_gpu_blocks_override": 512}
STEPS = "--longest", "1024", "--rounds", "1", "--arguments", json.dumps(SMALL)


def output_of(name, *flags):
    command = [sys.executable, "-m", f"benchmarks.gpu.{name}", *flags]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    ("model", "weights", "gigabytes"),
    [("llama-8b", "bfloat16", 15.0), ("llama-8b", "fp8", 8.0), ("qwen-30b-a3b", "bfloat16", 6.1)],
)
def test_one_streams_floor_reads_the_active_weights_once(model, weights, gigabytes):
    values = models.MODELS[model] | {"quantization_config": models.SCHEMES[weights]}
    seconds = floor(values, Case("decode", 1, 1), Hardware("", 1e9, 1e15))
    assert seconds == pytest.approx(gigabytes, abs=0.05)


@pytest.mark.slow
def test_our_kernels_give_what_vllms_own_give():
    assert output_of("kernels").count("the same result") == 11


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("command", "row"),
    [
        (("steps", "tiny", "--weights", "int4", "--loras", "2", *STEPS), "| decode, 1 x 1,024 |"),
        (("steps", "tiny", "--drafts", "3", *STEPS), "| decode, 1 x 1,024 |"),
        (("steps", "tiny-3.5", "--weights", "fp8-blocks", "--loras", "1", *STEPS), "| decode, 1 x"),
        (("serve", "tiny", "--loads", "2x16x8", "--max-model-len", "64"), "| 2 | 16 | 8 |"),
        (("train", "tiny", "--prompt-tokens", "16", "--answer-tokens", "8"), "| rollout |"),
    ],
    ids=["lora", "drafts", "hybrid", "serve", "train"],
)
def test_each_benchmark_runs(command, row):
    lines = [line for line in output_of(*command).splitlines() if line.startswith(row)]
    assert "%" in lines[0]
