"""Properties of prefix trees and packs, for any batch."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maxtext_vllm.backends.xla.dense_attention import visible_keys
from maxtext_vllm.model.batch import TREE_LEVELS
from maxtext_vllm.training import packing
from maxtext_vllm.training.packing import Layout
from maxtext_vllm.training.prefix_trees import forests
from maxtext_vllm.training.samples import Batch

WIDTH = 12
# Of two tokens, so that many begin alike.
texts = st.lists(st.integers(0, 1), max_size=WIDTH)
groups = st.lists(st.tuples(texts, st.lists(texts, min_size=1, max_size=9)), min_size=1, max_size=4)


def batch_of(groups):
    rows = [(prompt, completion) for prompt, completions in groups for completion in completions]
    prompts = np.array([[-1] * (WIDTH - len(prompt)) + prompt for prompt, _ in rows])
    completions = np.array([each + [-1] * (WIDTH - len(each)) for _, each in rows])
    return Batch(prompts, completions, np.hstack([prompts, completions]) >= 0), rows


@settings(max_examples=150)
@given(groups, st.sampled_from([None, TREE_LEVELS]), st.integers(8, 80), st.integers(1, 2))
def test_each_target_is_predicted_once_from_exactly_its_own_past(groups, levels, most, rows):
    batch, texts = batch_of(groups)
    found = list(forests(batch.samples(), most, levels, preferred=most // 2))
    assert all(forest.size <= most or len(forest.samples) == 1 for forest in found)
    scored = []
    for plan in packing.plans(found, Layout(rows, 1, 256, most)):
        (tokens, dense, *_), targets = packing.arrays(plan, rows, 1)
        visible = np.asarray(visible_keys(dense, None))
        for source, target, row, column in zip(*targets, strict=True):
            own, place = divmod(source, plan.length)
            prompt, completion = texts[row]
            (past,) = np.nonzero(visible[own, place])
            assert [*tokens[own, past], target] == prompt + completion[: column + 1]
            assert dense.positions[own, past].tolist() == list(range(len(past)))
            assert dense.trees.parents[own, past].tolist() == [-1, *past[:-1]]
            scored.append((row, column))
        if levels:
            assert_a_levels_state_is_the_parents(dense.trees)
    expected = [(r, c) for r, (p, text) in enumerate(texts) for c in range(not p, len(text))]
    assert sorted(scored) == expected


def assert_a_levels_state_is_the_parents(trees):
    assert trees.levels.max() < TREE_LEVELS
    for parents, levels in zip(trees.parents, trees.levels, strict=True):
        latest = {}
        for token, (parent, level) in enumerate(zip(parents, levels, strict=True)):
            assert parent < 0 or latest[levels[parent]] == parent
            latest[level] = token


@given(groups)
def test_what_samples_share_stands_once(groups):
    batch, _ = batch_of(groups)
    for forest in forests(batch.samples(), 999, None):
        inputs = [tuple(sample.inputs[:, 0]) for sample in forest.samples]
        assert forest.size == len({each[: n + 1] for each in inputs for n in range(len(each))})


@pytest.mark.parametrize("levels", [None, TREE_LEVELS])
def test_an_agents_samples_share_their_prompt_and_their_first_turns(levels):
    turns = np.repeat([[1], [1], [1], [2], [2], [3]], 50, axis=1)
    answers = np.repeat(np.arange(6)[:, None], 10, axis=1)
    batch = Batch(np.full((6, 100), 7), np.hstack([turns, answers]), np.ones((6, 160), bool))
    (forest,) = forests(batch.samples(), 999, levels)
    assert forest.size == 100 + 3 * 50 + 6 * 9


@pytest.mark.parametrize(("prompt", "sizes"), [(40, [1040, 640]), (400, [2000])])
def test_a_large_group_is_cut_only_if_its_prompt_is_cheap_to_repeat(prompt, sizes):
    answers = np.repeat(np.arange(8)[:, None], 201, axis=1)
    batch = Batch(np.full((8, prompt), 9), answers, np.ones((8, prompt + 201), bool))
    assert [forest.size for forest in forests(batch.samples(), 9999, None, 1100)] == sizes


@given(st.integers(1, 70_000), st.sampled_from([1, 3, 8]))
def test_rows_come_in_few_lengths_with_little_padding(tokens, split):
    lengths = Layout(1, split, 0, 0).lengths(tokens)
    assert tokens <= lengths[-1] <= max(256 * split, tokens + 128 * split, 1.25 * tokens)
    assert all(length % (128 * split) == 0 for length in lengths)
    assert sum(length > lengths[-1] / 2 for length in lengths) <= 4
    assert packing.rounded_down(lengths[-1] // split) == lengths[-1] // split
