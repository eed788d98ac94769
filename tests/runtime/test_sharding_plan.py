"""Sharding changes nothing, on virtual devices."""

import re

import pytest

from maxtext_vllm.errors import ConfigError
from maxtext_vllm.runtime.compilation import aot
from maxtext_vllm.sharding import serving_mesh
from tests.helpers import models
from tests.helpers.family_rows import ROWS
from tests.helpers.models import Fixture, assert_close, slow_unless
from tests.helpers.runners import in_two_chunks, runner_for

DENSE = {name: [(1, 1, 4), (2, 1, 4), (4, 1, 1)] for name in models.FAMILIES}
MESHES = DENSE | {
    name: [(1, 4, 1), (1, 4, 2), (2, 2, 2), (1, 1, 4)] for name in ("qwen3-moe", "deepseek3")
}
# Their delta nets have two key heads. The last two have 5 and 6 experts, of width 10.
MESHES |= {"qwen3.5": [(1, 1, 2), (2, 1, 2)]}
MESHES |= {"qwen3-next": [(2, 1, 2), (1, 5, 1)], "qwen3.5-moe": [(1, 1, 2), (2, 2, 1)]}
QUICK = {("gemma2", (1, 1, 4)), ("qwen2.5", (2, 1, 4)), ("deepseek3", (1, 4, 2))}
IN_CI = "llama3.1", "gemma4-small", "gpt-oss", "qwen3-moe", "qwen3.5-moe"


def mesh_of(sizes):
    return serving_mesh(**dict(zip(("data", "expert", "tensor"), sizes, strict=True)))


@pytest.mark.parametrize(
    "case",
    [
        slow_unless((name, mesh) in QUICK, (name, mesh), in_ci=mesh == meshes[1] and name in IN_CI)
        for name, meshes in MESHES.items()
        for mesh in meshes
    ],
)
def test_every_family_gives_the_same_logits_from_both_formats(case):
    fixture, mesh = Fixture(case[0]), mesh_of(case[1])
    keys = {"load_parameters_path": fixture.path, "model_name": fixture.model_name}
    logits = in_two_chunks(runner_for(fixture.hf, mesh=mesh, **keys))
    assert_close(logits, fixture.logits, fixture.tolerance)
    logits = in_two_chunks(runner_for(fixture.hf, mesh=mesh))
    assert_close(logits, models.reference_logits(fixture.hf), fixture.tolerance)


def test_biases_and_sinks_count_once_and_an_odd_vocabulary_is_padded(tmp_path):
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 2, "vocab_size": 259}
    folder = models.random_model(tmp_path, "gpt_oss", sliding_window=8, **sizes)
    logits = in_two_chunks(runner_for(folder, mesh=mesh_of((2, 2, 2))))
    assert_close(logits, models.reference_logits(folder))


@pytest.mark.slow
def test_a_hybrid_is_split_on_every_axis_at_once(tmp_path):
    fields = ROWS["qwen3_next"] | {"num_hidden_layers": 4}
    folder = models.random_model(tmp_path, "qwen3_next", **fields)
    logits = in_two_chunks(runner_for(folder, mesh=mesh_of((2, 2, 2))))
    assert_close(logits, models.reference_logits(folder))


@pytest.mark.parametrize(("name", "sizes"), [("deepseek3", (1, 1, 4)), ("qwen3-moe", (1, 2, 1))])
def test_a_device_holds_its_share_of_the_weights(name, sizes):
    whole = runner_for(Fixture(name).hf, mesh=mesh_of((2, 1, 1))).weights.nbytes
    part = runner_for(Fixture(name).hf, mesh=mesh_of(sizes)).weights.nbytes
    # Norms, routers and DeepSeek's down-projections are whole on every device.
    assert 1 / max(sizes) <= part / whole < 1 / max(sizes) + 0.12


def test_a_dense_decode_layer_is_two_all_reduces_and_no_gather():
    runner = runner_for(Fixture("llama3.1").hf, mesh=mesh_of((1, 1, 4)))
    program = aot.trace_forward(runner, 1, num_pages=9).lower().compile()
    collectives = r" (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)\S*\("
    lookup = 1  # In the embedding table, whose rows are sharded.
    expected = ["all-reduce"] * (lookup + 2 * len(runner.config.layers))
    assert re.findall(collectives, program.as_text()) == expected


@pytest.mark.parametrize(
    ("name", "sizes", "message"),
    [
        ("llama3.1", (1, 1, 3), r"4 heads with 2 KV heads.*tensor \[1, 2, 4\]"),
        ("llama3.1", (1, 2, 1), "no experts"),
        ("mixtral", (1, 2, 1), r"5 experts.*expert \[1, 5\]"),
        ("llama3.1", (4, 1, 4), "8 cpu device"),
        ("llama3.1", (-1, 1, -1), "only one"),
    ],
)
def test_a_split_that_cannot_work_is_refused(name, sizes, message):
    with pytest.raises(ConfigError, match=message):
        runner_for(Fixture(name).hf, mesh=mesh_of(sizes))
