"""The forward pass as XLA's GPU compiler records it, with no GPU."""

import re

import jax
import numpy as np
import pytest

from maxtext_vllm.backends.gpu import trials
from maxtext_vllm.compat.jax.cross_compile import as_if_on
from maxtext_vllm.compat.jax.gpu_topology import GpuHost
from maxtext_vllm.config import Config
from maxtext_vllm.families import read_config
from maxtext_vllm.lora.slots import LoraLimits, LoraSlots, can_adapt
from maxtext_vllm.quant.coded import Layout
from maxtext_vllm.runtime import cuda_graphs
from maxtext_vllm.runtime.compilation import aot
from maxtext_vllm.runtime.compilation.launches import read_dump
from maxtext_vllm.runtime.model_runner import Limits, ModelRunner
from maxtext_vllm.sharding import serving_mesh
from tests.helpers import published
from tests.helpers.gpu_dumps import moving_launches

HYBRID = published.QWEN_35B | {"num_experts": 8, "num_experts_per_tok": 2, "vocab_size": 1024}
OF_LAYERS = "cublas", "custom-call", "ffi", "loop_convert", "pallas", "psum", "triton"
CASES = {
    "dense": (published.SMALL, "h100-1", {}),
    "tensor": (published.SMALL, "h100-2", {"tensor": 2}),
    "data": (published.SMALL, "h100-2", {"data": 2}),
    "experts": (published.SMALL_MOE, "h100-2", {"expert": 2}),
    "hybrid": (HYBRID | {"full_attention_interval": 2}, "h100-1", {}),
}


def compiled(name, layers, folder, *, lora=False, **settings):
    values, topology, axes = CASES[name] if isinstance(name, str) else (name, "h100-1", {})
    host = GpuHost.named(topology)
    mesh = serving_mesh(host.devices(), **axes)
    config = read_config(values | {"num_hidden_layers": layers})
    runner = ModelRunner.build(
        config, mesh, Limits(1024, 16, 16, cache_groups=True), Config(**settings)
    )
    if lora:
        ranks = {path: 16 for path, spec in runner.preparer.specs.items() if can_adapt(path, spec)}
        runner.lora = LoraSlots(runner.preparer, LoraLimits(4, ranks))
        runner.lora.make_abstract()
    with as_if_on(mesh):
        runner.weights.update(runner.preparer.abstract(runner.dtype, {}))
        lowered = aot.trace_forward(runner, 16, num_pages=100, lora=lora).lower()
    assert not trials._failures
    return lowered.compile(host.compiler_options | {"xla_dump_to": str(folder)})


QWEN_8B = published.LLAMA_8B | {"model_type": "qwen3", "head_dim": 128}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "options", "most"),
    [
        (QWEN_8B, {}, 10),
        (QWEN_8B, {"lora": True}, 18),
        (published.QWEN_30B, {}, 12),
        (published.QWEN_35B, {}, 16),
    ],
    ids=["dense", "lora", "moe", "hybrid"],
)
def test_a_decode_layers_launches(values, options, most, tmp_path):
    shallow, deep = tmp_path / "4", tmp_path / "8"
    compiled(values, 4, shallow, **options)
    compiled(values, 8, deep, **options)
    assert 4 * 8 < read_dump(deep).total - read_dump(shallow).total <= 4 * most
    assert read_dump(deep)[1:] == (1, 0)
    moving = moving_launches(deep)
    assert len(moving) < 16 and not [name for name in moving if name.startswith(OF_LAYERS)]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_pass_is_one_graph_and_no_layer_touches_a_buffer_that_moves(name, tmp_path):
    shallow, deep = tmp_path / "2", tmp_path / "6"
    compiled(name, 2, shallow)
    compiled(name, 6, deep)
    assert read_dump(deep)[1:] == (1, 0)
    assert read_dump(deep).total > read_dump(shallow).total + 4 * 8
    moving = moving_launches(deep)
    assert len(moving) < len(moving_launches(shallow)) + 4  # Not even one for each further layer.
    assert not [name for name in moving if name.startswith(OF_LAYERS)]


@pytest.mark.slow
@pytest.mark.parametrize(("tensor", "block"), [(2, 128), (4, 0), (8, 0)])
def test_a_shard_that_cuts_blocks_of_fp8_keeps_the_kernel(tensor, block):
    """An expert's 768 rows are three blocks on each of two devices, and no whole number on four."""
    mesh = serving_mesh(GpuHost.named(f"h100-{tensor}").devices(), tensor=tensor)
    config = read_config(published.QWEN_30B | {"num_hidden_layers": 1})
    runner = ModelRunner.build(config, mesh, Limits(1024, 8, 8), Config())
    made_for_it = Layout("fp8", 128, np.dtype("float32"), input_block=128)
    coded = {path: made_for_it for path in runner.preparer.specs if "layers" in path}
    coded = runner.preparer.matrices_of(coded)
    served = runner.preparer.layouts(coded)
    assert {each.input_block for path, each in served.items() if path.endswith("/wo")} == {block}
    with as_if_on(mesh):
        runner.weights.update(runner.preparer.abstract(runner.dtype, coded))
        aot.trace_forward(runner, 8, num_pages=100)
    assert not trials._failures


@pytest.mark.slow
def test_each_of_those_is_lost_without_its_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_command_buffer=-COLLECTIVES")
    monkeypatch.setattr(cuda_graphs, "written", lambda room, value: value)
    compiled("tensor", 3, tmp_path)
    assert read_dump(tmp_path).outside_graphs >= 2 * 3
    assert len(moving_launches(tmp_path)) > 20


@pytest.mark.slow
def test_writing_the_outputs_in_place_exchanges_nothing_more(tmp_path, monkeypatch):
    def collectives(folder):
        text = compiled("data", 1, tmp_path / folder).as_text()
        return sorted(
            re.findall(
                r" (all-(?:gather|reduce|to-all)|collective-\w+|reduce-scatter)(?:-start)?\(", text
            )
        )

    ours = collectives("ours")
    monkeypatch.setattr(cuda_graphs, "written", lambda room, value: value)
    jax.clear_caches()
    assert ours == collectives("new buffers") != []
    monkeypatch.setattr("maxtext_vllm.backends.gpu.backend.GpuBackend.replays_graphs", False)
    assert len(ours) <= len(collectives("plain"))
