"""The head and the sampler keep the vocabulary sharded, and that changes no result."""

import dataclasses

import jax
import numpy as np
import pytest

from maxtext_vllm.backends.base import Backend
from maxtext_vllm.config import make_config
from maxtext_vllm.families import read_config
from maxtext_vllm.model.architecture import DraftHead
from maxtext_vllm.runtime.compilation import aot, hlo
from maxtext_vllm.runtime.model_runner import Limits, ModelRunner
from maxtext_vllm.runtime.sampling import sampling_ops
from maxtext_vllm.runtime.sampling.sampler import (
    LogitAdjustments,
    LogprobOptions,
    Sampler,
    SamplingParameters,
    mask_words,
)
from maxtext_vllm.runtime.sampling.vocab_shards import vocab_shards
from maxtext_vllm.runtime.sharding_plan import WIDE, ShardingPlan
from maxtext_vllm.sharding import serving_mesh
from tests.helpers import models
from tests.helpers.engines import engine, generate
from tests.helpers.maxengines import Driver
from tests.helpers.models import TOKENS
from tests.helpers.runners import sampler_for, serving_on

ROWS = 8
ODD = 50_257  # GPT-2's. Four devices divide it into neither equal parts nor whole buckets.


def sharded(platform, logits, options):
    """Gives a sampler on four devices, and the logits as the head would give them."""
    plan = ShardingPlan(serving_mesh(expert=2, tensor=2), WIDE)
    size = logits.shape[1]
    padded = np.pad(logits, ((0, 0), (0, -size % 4)), constant_values=-np.inf)
    sampler = Sampler(Backend(platform), plan.sharding(), 32, options, vocab_shards(plan, size))
    return sampler, jax.device_put(padded, plan.sharding(None, "vocab"))


def batch(size, counter):
    """Gives logits with ties, and a row for each way of sampling."""
    rng = np.random.default_rng(counter)
    logits = (2 * rng.normal(size=(ROWS, size))).round(2).astype(np.float32)
    allowed = rng.integers(2**32, size=(3, mask_words(size)), dtype=np.uint32)
    amounts = np.array([[6.0], [1.3], [0.5]]).repeat(40, axis=1)
    adjustments = LogitAdjustments(np.linspace(0, size - 1, 40).astype(int), amounts)
    options = [
        {"temperature": 0},
        {"temperature": 1},
        {"temperature": 0.8, "top_k": 20},
        {"temperature": 1.2, "top_k": 150},
        {"temperature": 1, "top_p": 0.9},
        {"temperature": 1, "min_p": 0.05},
        {"temperature": 1, "allowed": np.bitwise_and.reduce(allowed)},
        {"temperature": 1, "adjustments": adjustments},
    ]
    rows = [SamplingParameters(**each, seed=i, counter=counter) for i, each in enumerate(options)]
    return logits, rows


@pytest.mark.parametrize(("platform", "size"), [("cpu", 259), ("cpu", ODD), ("gpu", ODD)])
def test_four_devices_give_the_results_of_one(platform, size):
    options = LogprobOptions(20, processed=True)
    asked = {"num_logprobs": 20, "keep_values": True}
    named = [[0, size // 2, size - 1]] * ROWS
    for counter in range(10):
        logits, rows = batch(size, counter)
        expected = sampler_for("cpu", options).sample(logits, rows, **asked)
        sampler, columns = sharded(platform, logits, options)
        tokens, scores, values = sampler.sample(columns, rows, **asked)
        np.testing.assert_array_equal(tokens, expected.tokens)
        np.testing.assert_array_equal(scores.tokens, expected.scores.tokens)
        np.testing.assert_array_equal(scores.ranks, expected.scores.ranks)
        models.assert_close(scores.values, expected.scores.values, 1e-5)
        models.assert_close(np.asarray(values)[:, :size], expected.values, 1e-5)
        picked = np.asarray(sampler.pick(values, named))[:, :3]
        models.assert_close(picked, np.asarray(expected.values)[:, named[0]], 1e-5)


def test_a_seed_gives_the_tokens_that_it_gave_in_the_first_release():
    logits, rows = batch(ODD, 0)
    sampler, columns = sharded("cpu", logits, LogprobOptions())
    recorded = [36758, 41780, 9390, 43118, 36034, 8900, 25603, 46142]
    assert sampler.sample(columns, rows).tokens.tolist() == recorded


def test_all_log_probabilities_leave_out_the_padding_and_a_bad_shard_fails_its_row():
    logits, _ = batch(259, 0)
    logits[0, 258], logits[1, 70], logits[2], logits[3, 5:] = np.nan, np.inf, -np.inf, -np.inf
    sampler, columns = sharded("cpu", logits, LogprobOptions(259))
    tokens = sampler.sample(columns, [SamplingParameters(1.0, top_p=0.9)] * ROWS).tokens
    assert (np.asarray(tokens) == sampling_ops.FAILED).tolist() == [True] * 3 + [False] * 5
    scores = sampler.score(columns, np.full(ROWS, 200, np.int32), 259)
    np.testing.assert_array_equal(scores.tokens[3:, 1:], np.argsort(-logits[3:], stable=True))
    assert scores.ranks[3] == 259


@pytest.mark.slow
def test_a_warm_engine_on_a_mesh_compiles_nothing_and_scores_as_transformers(
    tmp_path, compilations
):
    from vllm import SamplingParams

    folder = models.random_model(tmp_path, "llama", vocab_size=259)
    prompt = TOKENS[0, :5].tolist()
    options = [
        {"temperature": 0, "prompt_logprobs": 2, "logit_bias": {258: 0.1}},
        {"seed": 1, "top_k": 9, "top_p": 0.9, "temperature": 0.7, "logprobs": 3},
        {"seed": 2, "allowed_token_ids": [1, 130, 258], "logprob_token_ids": [0, 258]},
    ]
    params = [SamplingParams(max_tokens=4, ignore_eos=True, **each) for each in options]
    flags = {"enforce_eager": False, "skip_tokenizer_init": True, "max_num_batched_tokens": 4}
    with engine(folder, tensor_parallel_size=4, **flags) as llm:
        compilations.clear()
        results = generate(llm, [prompt] * 3, params)
        assert compilations == []
    for result in results[1:]:
        (output,) = result.outputs
        logits = models.reference_logits(folder, [prompt + list(output.token_ids)])
        for given, row in zip(output.logprobs, models.log_softmax(logits[0, 4:-1]), strict=True):
            assert len(given) > 1
            models.assert_close([each.logprob for each in given.values()], row[list(given)])


def assert_no_gather(programs):
    """Even a tenth of the logits is too much."""
    texts = [program.as_text() for program in aot.compile_all(programs)]
    assert max(max(hlo.exchanged_sizes(text), default=0) for text in texts) < ROWS * ODD / 10


def runner_without_weights(**vocab):
    config = read_config(models.config_of("llama3.1") | {"vocab_size": ODD})
    config = dataclasses.replace(config, vocab=dataclasses.replace(config.vocab, **vocab))
    limits = Limits(max_length=16, max_sequences=ROWS, max_tokens=ROWS)
    settings = make_config({"dtype": "float32"})
    with serving_on(Backend("gpu")):
        runner = ModelRunner.build(
            config, serving_mesh(tensor=4), limits, settings, logprobs=LogprobOptions(20)
        )
    runner.weights.update(runner.preparer.abstract(np.float32))
    return runner


@pytest.mark.parametrize(
    "vocab",
    [
        {"tied": False},
        {"tied": True},
        {"tied": False, "draft_head": DraftHead("eagle3", vocab_size=8000)},
    ],
    ids=["own", "tied", "draft"],
)
def test_no_head_gathers_the_logits(vocab):
    assert_no_gather([aot.trace_head(runner_without_weights(**vocab), ROWS)])


def test_no_sampler_of_an_accelerator_gathers_the_logits():
    assert_no_gather(aot.trace_samplers(runner_without_weights(), ROWS))


def test_no_separate_stage_gathers_the_logits():
    """These are a CPU's stages, and what scores a prompt or named tokens on any device."""
    logits, rows = batch(ODD, 0)
    sampler, columns = sharded("cpu", logits, LogprobOptions(20))
    assert sampler.last_tokens is not None  # Made outside the trace.

    def stages(logits):
        output = sampler.sample(logits, rows, num_logprobs=20, keep_values=True)
        greedy = sampler.sample(logits, []).tokens
        prompt = sampler.score(logits, np.arange(ROWS), 20)
        return output.scores, greedy, prompt, sampler.pick(output.values, [[3]])

    assert_no_gather([jax.jit(stages).trace(columns)])
    with pytest.raises(AssertionError):
        assert_no_gather([jax.jit(abs, out_shardings=sampler.last_tokens.sharding).trace(columns)])


@pytest.mark.slow
def test_maxengine_gives_logits_without_the_padding(tmp_path):
    folder = models.random_model(tmp_path, "llama", vocab_size=259)
    driver = Driver(folder, 2, ici_tensor_parallelism=2)
    prefix = driver.prefill(TOKENS[0, :5])
    first, _ = driver.complete(prefix, 1)
    expected = models.reference_logits(folder, [[*TOKENS[0, :5], first]])
    models.assert_close(prefix["logits"][0, 0], expected[0, 4])
    models.assert_close(driver.state["logits"][0, 0], expected[0, 5])
