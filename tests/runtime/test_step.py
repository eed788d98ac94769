import dataclasses
import itertools
import random

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.runtime.batching import SequenceChunk, independent, split
from maxtext_vllm.runtime.memory import kv_cache_bytes
from maxtext_vllm.sharding import serving_mesh
from maxtext_vllm.utils import host
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.load import configured_weights
from tests.helpers import models
from tests.helpers.models import TOKENS, Fixture, assert_close
from tests.helpers.runners import all_logits, in_two_chunks, runner_for


@pytest.mark.parametrize(
    "fixture",
    [
        models.slow_unless(False, each, each in map(Fixture, models.UNLIKE))
        for each in models.CHECKPOINTS
    ],
)
def test_every_maxtext_checkpoint_gives_maxtexts_logits(fixture):
    keys = {"load_parameters_path": fixture.path, "model_name": fixture.model_name}
    assert_close(in_two_chunks(runner_for(fixture.hf, **keys)), fixture.logits, fixture.tolerance)


@pytest.mark.parametrize("name", ["qwen3", "gpt-oss"])
def test_plain_xla_gives_maxtexts_logits(name, monkeypatch):
    monkeypatch.setenv("MAXTEXT_VLLM_CPU_KERNELS", "0")
    fixture = Fixture(name)
    runner = runner_for(
        fixture.hf, load_parameters_path=fixture.path, model_name=fixture.model_name
    )
    assert runner.backend.name != "CPU"
    assert_close(in_two_chunks(runner), fixture.logits)


@pytest.mark.parametrize(("head_dim", "kernels"), [(64, "0"), (64, "1"), (80, "0"), (80, "1")])
def test_head_sizes_on_every_back_end(head_dim, kernels, monkeypatch, tmp_path):
    monkeypatch.setenv("MAXTEXT_VLLM_CPU_KERNELS", kernels)
    folder = models.random_model(tmp_path, "mistral", head_dim=head_dim, sliding_window=8)
    assert_close(in_two_chunks(runner_for(folder)), models.reference_logits(folder))


@pytest.mark.parametrize(("dtype", "spread"), [("bfloat16", 0.05), ("float16", 0.01)])
def test_16_bit_dtypes_halve_the_cache_and_stay_near_float32(dtype, spread):
    folder = Fixture("llama3.1").hf
    runner = runner_for(folder, dtype)
    assert 2 * runner.kv_cache.page_bytes == runner_for(folder).kv_cache.page_bytes
    assert runner.backend.name == "CPU" or runner.token_buckets.fit(1) > 1, (
        "XLA's slow one-row product"
    )
    assert 0 < (in_two_chunks(runner) - models.reference_logits(folder)).std() < spread


def test_weight_dtype_rounds_the_weights_and_nothing_else():
    folder = Fixture("llama3.1").hf
    expected = models.rounded_reference_logits(folder)
    assert_close(in_two_chunks(runner_for(folder, weight_dtype="bfloat16")), expected)


def test_a_sequence_reads_a_page_that_another_fills_in_the_same_step():
    folder = Fixture("llama3.1").hf
    logits = all_logits(
        runner_for(folder),
        [SequenceChunk(TOKENS[0, :20], 0, [1, 2]), SequenceChunk(TOKENS[0, 16:28], 16, [1, 3])],
    )
    assert_close(logits[20:], models.reference_logits(folder)[0, 16:28])


def test_the_pool_is_updated_in_place():
    runner = runner_for(Fixture("llama3.1").hf)
    before = [
        array.unsafe_buffer_pointer()
        for array in jax.tree.leaves(jax.block_until_ready(runner.kv_cache.pools))
    ]
    in_two_chunks(runner)
    assert [
        array.unsafe_buffer_pointer() for array in jax.tree.leaves(runner.kv_cache.pools)
    ] == before


def test_deepseek_caches_only_the_compressed_vector():
    values = models.config_of("deepseek3")
    per_token = (values["kv_lora_rank"] + values["qk_rope_head_dim"]) * values["num_hidden_layers"]
    assert runner_for(Fixture("deepseek3").hf).kv_cache.page_bytes == 16 * per_token * 4


@pytest.mark.parametrize(
    ("max_length", "total_gib", "free_gib", "expected"),
    [
        (64, 64, 60, lambda page: (4 * 4 + 1) * page),  # Every sequence in full, and vLLM's spare.
        (2**22, 64, 60, lambda page: 4 * 2**30 + page),
        (2**20, 16, 15, lambda page: 2 * 2**30 + page),
        (2**23, 64, 60, lambda page: (2**19 + 1) * page),  # One sequence needs more.
        (2**23, 64, 2, lambda page: 2**30),
    ],
)
def test_the_default_pool_on_a_host(max_length, total_gib, free_gib, expected, monkeypatch):
    runner = runner_for(Fixture("llama3.1").hf, mesh=serving_mesh(jax.devices("cpu")[:1]))
    runner.limits = dataclasses.replace(runner.limits, max_length=max_length)
    monkeypatch.setattr(host, "memory", lambda: (total_gib * 2**30, free_gib * 2**30))
    assert kv_cache_bytes(runner) == expected(runner.kv_cache.page_bytes)


def test_a_pool_that_is_asked_for():
    runner = runner_for(Fixture("llama3.1").hf)
    assert kv_cache_bytes(runner, exactly=12345) == 12345
    with pytest.raises(ConfigError, match="kv-cache-memory-bytes"):
        kv_cache_bytes(runner, exactly=2**50)
    with pytest.raises(ConfigError, match="gpu-memory-utilization"):
        kv_cache_bytes(runner, share=1e-9)


@settings(max_examples=100)
@given(st.lists(st.integers(1, 40), max_size=8), st.integers(1, 32), st.integers(1, 4))
def test_splitting_keeps_every_token_in_order_and_in_bounds(lengths, most_tokens, most_runs):
    runs = [
        SequenceChunk(list(range(7, 7 + length)), 7, [index])
        for index, length in enumerate(lengths)
    ]
    pieces = list(split(runs, most_tokens, most_runs))
    assert all(
        len(p) <= most_runs and sum(len(run.token_ids) for run in p) <= most_tokens for p in pieces
    )

    def flat(runs):
        return [
            (run.pages, run.start + i, token)
            for run in runs
            for i, token in enumerate(run.token_ids)
        ]

    assert flat(itertools.chain(*pieces)) == flat(runs)


def test_a_kernel_that_writes_late_gets_a_shared_page_from_an_earlier_pass():
    filler, other = SequenceChunk([0] * 20, 0, [1, 2]), SequenceChunk([0], 17, [5, 6])
    reader = SequenceChunk([0] * 4, 16, [1, 3])
    assert list(independent([filler, other, reader, reader], [16])) == [
        [filler, other],
        [reader] * 2,
    ]


@pytest.mark.parametrize("tensor", [1, 2])
def test_fused_weights_come_in_any_order_and_no_part_waits_on_the_device(tensor, monkeypatch):
    monkeypatch.setenv("MAXTEXT_VLLM_CPU_KERNELS", "0")
    folder = Fixture("llama3.1").hf
    runner = runner_for(folder, mesh=serving_mesh(tensor=tensor))
    tensors = list(configured_weights(ModelFiles(folder), Config()).tensors())
    random.Random(0).shuffle(tensors)
    runner.weights.free(path for path, _ in tensors)

    def watched():
        for item in tensors:
            yield item
            shapes.update(array.shape for array in jax.live_arrays() if id(array) not in before)

    earlier = jax.live_arrays()
    before = set(map(id, earlier))
    shapes = set()
    runner.weights.sync(watched())
    assert shapes == {array.shape for array in jax.tree.leaves(runner.weights.by_name())}
    assert_close(in_two_chunks(runner), models.reference_logits(folder))
