import jax
import numpy as np
import pytest
from scipy import stats

from maxtext_vllm.runtime import sampling_ops
from maxtext_vllm.runtime.sampler import Draw, Edits, sample
from tests.models import log_softmax

VOCAB = 700
LOGITS = np.random.default_rng(0).normal(size=VOCAB).astype(np.float32) * 1.5
BLOCK = np.tile(LOGITS, (32, 1))


@pytest.mark.parametrize(("top_k", "temperature"), [(0, 1.0), (VOCAB, 1.0), (0, 0.6), (100, 1.0)])
def test_frequencies_fit_the_softmax_beside_greedy_rows(top_k, temperature):
    drawn = []
    for counter in range(300):
        draws = [
            Draw(),
            *(Draw(temperature, top_k, seed=row, counter=counter) for row in range(31)),
        ]
        greedy, *tokens = np.asarray(sample(BLOCK, draws)[0])
        assert greedy == LOGITS.argmax()
        drawn += tokens
    kept = np.sort(LOGITS)[-top_k] <= LOGITS
    expected = np.exp(log_softmax(LOGITS[kept].astype(float) / temperature)) * len(drawn)
    counts = np.bincount(drawn, minlength=VOCAB)
    assert not counts[~kept].any()
    bins = np.where(expected > 10, np.arange(kept.sum()), expected.argmin())
    observed, expected = (np.bincount(bins, x)[np.unique(bins)] for x in (counts[kept], expected))
    assert stats.chisquare(observed, expected).pvalue > 1e-3


def test_a_seed_means_the_same_in_any_row_and_under_any_default_generator():
    draws = [Draw(1.0, seed=seed) for seed in (-1, 2**63, *range(30))]
    tokens = np.asarray(sample(BLOCK, draws)[0])
    assert len(set(tokens)) > 16
    with jax.default_prng_impl("unsafe_rbg"):
        np.testing.assert_array_equal(sample(BLOCK, draws[::-1])[0], tokens[::-1])


@pytest.mark.parametrize("draw", [Draw(), Draw(1.0), Draw(0.7, 5, 0.9)])
def test_a_row_with_no_distribution_fails_alone(draw):
    logits = BLOCK.copy()
    logits[0, 300], logits[1, 5], logits[2] = np.nan, np.inf, -np.inf
    failed = np.asarray(sample(logits, [draw] * 32)[0]) == sampling_ops.FAILED
    assert failed.tolist() == [True] * 3 + [False] * 29


def test_more_edits_than_fit_one_call():
    edits = Edits(np.arange(VOCAB), np.array([[1.0], [1.0], [0.25]]).repeat(VOCAB, axis=1))
    np.testing.assert_allclose(sample(BLOCK, [Draw(edits=edits)] * 32)[1], BLOCK + 0.75, atol=1e-6)


@pytest.mark.parametrize(
    ("draw", "stages"),
    [
        (Draw(), ["greedy"]),
        (Draw(1.0), ["draw"]),
        (Draw(0.5, top_p=0.9), ["heat", "truncate", "draw"]),
    ],
)
def test_a_request_pays_only_for_what_it_uses(draw, stages):
    program = jax.make_jaxpr(lambda logits: sample(logits, [draw]))(BLOCK)
    assert [equation.params["name"] for equation in program.eqns] == stages
