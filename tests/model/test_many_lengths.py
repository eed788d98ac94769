"""A model that is called on texts of many lengths, as when a data set is scored."""

import gc

import jax
import numpy as np
import pytest

from maxtext_vllm import TunixMaxTextAdapter
from maxtext_vllm.compat.jax import compiled_programs
from maxtext_vllm.compat.jax.compiled_programs import ProgramBudget
from maxtext_vllm.model import length_buckets
from tests.helpers.models import TOKENS, Fixture, assert_close


def test_few_buckets_waste_little():
    lengths = np.arange(32, 8193)
    buckets = np.array([length_buckets.bucket(int(length)) for length in lengths])
    assert len(set(buckets)) < 40
    assert ((lengths <= buckets) & (buckets < 1.25 * lengths)).all()


@pytest.mark.parametrize("name", ["llama3.1", pytest.param("qwen3.5", marks=pytest.mark.slow)])
def test_a_new_length_compiles_only_the_cut_of_its_logits(name, compilations):
    fixture = Fixture(name)
    model = fixture.load()
    for length in 41, 42, 47:
        compilations.clear()
        visible = np.ones((2, length, length), bool)
        logits = model(TOKENS[:, :length], mask=visible)
        assert length == 41 or len(compilations) <= 1
        assert_close(logits, fixture.logits[:, :length], fixture.tolerance)


def test_padding_keeps_segments_and_the_errors_for_a_wrong_shape():
    fixture = Fixture("llama3.1")
    model = fixture.load()
    tokens = np.hstack([TOKENS[:, :20], TOKENS[:, :23]])
    positions = np.r_[0:20, 0:23][None]
    logits = model(tokens, positions, np.repeat([[1, 2]], [20, 23], axis=1))
    assert_close(logits[:, 20:], fixture.logits[:, :23])
    with pytest.raises(ValueError, match=r"\(1, 40\), but tokens has \(2, 43\)"):
        model(tokens, positions[:, :40])


@pytest.mark.slow
@pytest.mark.parametrize("traced", [False, True])
def test_programs_are_dropped_before_the_mappings_run_out(traced, monkeypatch):
    fixture = Fixture("llama3.1")
    adapter = TunixMaxTextAdapter(fixture.load())
    jax.clear_caches()
    gc.collect()
    count = compiled_programs.mappings
    limit = count()[0] + 800
    monkeypatch.setattr(compiled_programs, "mappings", lambda: (count()[0], limit))
    monkeypatch.setattr(compiled_programs, "budget", ProgramBudget())
    call = jax.jit(adapter.__call__) if traced else adapter
    used = []
    for length in range(2, 20):
        logits, _ = call(TOKENS[:, :length], attention_mask=np.ones((2, length), bool))
        assert_close(logits, fixture.logits[:, :length])
        used.append(count()[0])
    assert max(used) < limit
    assert np.diff(used).min() < -100, "the room was never short"


def test_programs_are_dropped_after_many_shapes_where_mappings_abound(monkeypatch):
    drops = []
    monkeypatch.setattr(compiled_programs, "mappings", lambda: (0, 2**31))
    monkeypatch.setattr(jax, "clear_caches", lambda: drops.append(length))
    budget = ProgramBudget()
    for length in [7] * 600 + list(range(600)):
        budget.make_room((1, length))
    assert drops == [512]
