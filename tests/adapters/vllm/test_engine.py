"""Sampling options and scheduling, through a real engine on a tiny model."""

import json
import shutil

import jax
import numpy as np
import pytest
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams

from tests.helpers import models
from tests.helpers.engines import core_of, engine, generate, tokens_of
from tests.helpers.models import TOKENS, assert_close, log_softmax

PROMPT = TOKENS[0, :10].tolist()


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with engine(tiny_llama, enforce_eager=False, num_gpu_blocks_override=12) as llm:
        yield llm


def one(llm, prompt=PROMPT, **options):
    return tokens_of(generate(llm, [prompt], **options))[0]


@pytest.mark.parametrize("bos", [[], [1]])
def test_chunked_prefill_at_and_around_the_boundaries(llm, tiny_llama, bos):
    for length in 1, 15, 16, 17, 32, 33:
        prompt = [*bos, *TOKENS[1]][:length]
        llm.reset_prefix_cache()
        models.assert_greedy(tiny_llama, prompt, one(llm, prompt, max_tokens=4))


def test_a_string_gets_one_bos_and_token_ids_are_left_alone(llm):
    params = SamplingParams(max_tokens=1)
    assert llm.generate("w7 w8", params)[0].prompt_token_ids == [1, 7, 8]
    assert llm.chat([{"role": "user", "content": "w7"}], params)[0].prompt_token_ids == [1, 4, 7, 5]
    assert generate(llm, [[7, 8]], params)[0].prompt_token_ids == [7, 8]


def test_either_end_token_stops_its_row_and_others_go_on(llm):
    params = [
        SamplingParams(temperature=0, max_tokens=5, logit_bias={token: 100}) for token in (2, 3, 4)
    ]
    assert tokens_of(generate(llm, [PROMPT] * 3, params)) == [[2], [3], [4] * 5]


def test_options_have_their_documented_effect(llm):
    plain = one(llm, max_tokens=12)
    assert set(one(llm, temperature=1, allowed_token_ids=[9, 10], max_tokens=30)) == {9, 10}
    assert one(llm, temperature=1, min_p=1.0, max_tokens=12) == plain
    assert one(llm, temperature=1, top_k=1, max_tokens=12) == plain
    assert one(llm, temperature=1, top_p=1e-6, max_tokens=12) == plain
    assert one(llm, bad_words=[f"w{plain[0]}"])[0] != plain[0]
    pair = one(llm, bad_words=[f"w{plain[0]} w{plain[1]}"])
    assert pair[0] == plain[0] and pair[1] != plain[1]
    assert len(one(llm, ignore_eos=False, logit_bias={2: 100}, min_tokens=4)) == 5
    assert one(llm, stop=[f"w{plain[2]}"], max_tokens=12) == plain[:3]


@pytest.mark.parametrize("name", ["frequency", "presence", "repetition"])
def test_each_penalty_follows_its_formula(llm, tiny_llama, name):
    tokens = one(llm, max_tokens=40, **{f"{name}_penalty": 1.9})
    assert tokens != one(llm, max_tokens=40)
    for step, row in enumerate(models.reference_rows(tiny_llama, PROMPT, tokens)):
        counts = np.bincount(tokens[:step], minlength=len(row))
        seen = np.isin(np.arange(len(row)), PROMPT + tokens[:step])
        penalised = {
            "frequency": row - 1.9 * counts,
            "presence": row - 1.9 * (counts > 0),
            "repetition": np.where(seen, np.where(row > 0, row / 1.9, row * 1.9), row),
        }
        assert tokens[step] == penalised[name].argmax()


@pytest.mark.parametrize("generator", ["threefry2x32", "unsafe_rbg"])
def test_seeds(llm, generator):
    seeded = SamplingParams(seed=7, max_tokens=16, ignore_eos=True)
    (alone,) = tokens_of(generate(llm, [PROMPT], seeded))
    with jax.default_prng_impl(generator):
        others = SamplingParams(top_k=-1, max_tokens=16)
        assert (
            tokens_of(generate(llm, [TOKENS[1], PROMPT, [5]], [others, seeded, others]))[1] == alone
        )
        samples = tokens_of(generate(llm, [TOKENS[0, :20]], temperature=1, seed=7, n=4))
        assert len(set(map(tuple, samples))) == 4
        assert one(llm, temperature=1) != one(llm, temperature=1)


def test_prompt_logprobs_twice_with_prefix_caching(llm, tiny_llama):
    prompt = TOKENS[0, :40].tolist()
    expected = log_softmax(models.reference_logits(tiny_llama)[0])
    for _ in range(2):
        (result,) = generate(llm, [prompt], max_tokens=1, prompt_logprobs=2, logprobs=0)
        assert result.prompt_logprobs[0] is None
        for row, token, given in zip(
            expected, prompt[1:], result.prompt_logprobs[1:], strict=False
        ):
            assert set(given) == {token, *np.argsort(-row)[:2]}
            assert_close([value.logprob for value in given.values()], row[list(given)])
            assert given[token].rank == (row >= row[token]).sum()
        assert len(result.prompt_logprobs) == 40
        ((token, value),) = result.outputs[0].logprobs[0].items()
        assert_close(value.logprob, expected[39, token])


def test_named_tokens_are_scored_beside_a_request_for_the_best(llm, tiny_llama):
    params = [
        SamplingParams(temperature=0, max_tokens=1, **o)
        for o in ({"logprob_token_ids": [200, 7]}, {"logprobs": 5})
    ]
    row = log_softmax(models.reference_logits(tiny_llama)[0, 3])
    named, best = (
        result.outputs[0].logprobs[0] for result in generate(llm, [PROMPT[:4]] * 2, params)
    )
    assert (set(named), set(best)) == ({200, 7, row.argmax()}, set(np.argsort(-row)[:5]))
    assert_close([value.logprob for value in named.values()], row[list(named)])


@pytest.mark.parametrize(
    "mode", ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
)
def test_logprobs_modes(tiny_llama, mode):
    with engine(tiny_llama, logprobs_mode=mode) as llm:
        (result,) = generate(
            llm, [PROMPT], temperature=0.6, top_k=8, logprobs=3, prompt_logprobs=0, max_tokens=1
        )
    finish = log_softmax if mode.endswith("logprobs") else np.asarray
    logits = models.reference_logits(tiny_llama)[0]
    row = logits[9]
    if mode.startswith("processed"):
        row = np.where(row >= np.sort(row)[-8], row / 0.6, -np.inf)
    given = result.outputs[0].logprobs[0]
    assert_close([value.logprob for value in given.values()], finish(row)[list(given)])
    assert_close(result.prompt_logprobs[9][PROMPT[9]].logprob, finish(logits[8])[PROMPT[9]])


def test_200_mixed_requests_compile_nothing_and_change_no_answer(llm, tiny_llama, compilations):
    rng = np.random.default_rng(0)
    kinds = [
        {"temperature": 0},
        {"temperature": 0, "logprobs": 20, "prompt_logprobs": 1},
        {"temperature": 0.7, "top_p": 0.9, "top_k": 100, "min_p": 0.01, "seed": 3, "logprobs": 0},
        {"repetition_penalty": 1.2, "logit_bias": {5: 1}, "min_tokens": 1, "n": 2},
    ]
    prompts = [TOKENS[rng.integers(2), : rng.integers(1, 48)] for _ in range(200)]
    params = [
        SamplingParams(max_tokens=int(rng.integers(1, 24)), **kinds[i % 4]) for i in range(200)
    ]
    results = generate(llm, prompts, params)
    assert compilations == []
    for result in [*results[0::4], *results[1::4]]:
        models.assert_greedy(tiny_llama, result.prompt_token_ids, result.outputs[0].token_ids)
    expected = log_softmax(models.reference_logits(tiny_llama, [results[1].prompt_token_ids])[0])
    for row, given in zip(expected, results[1].prompt_logprobs[1:], strict=False):
        assert_close([value.logprob for value in given.values()], row[list(given)])
    assert core_of(llm).scheduler.kv_cache_manager.usage == 0


def test_aborted_requests_leave_nothing_behind(llm, tiny_llama):
    core, steps = core_of(llm), llm.llm_engine
    for name in "abcdef":  # The last two are still waiting, and the worker has never seen them.
        steps.add_request(
            name, {"prompt_token_ids": PROMPT}, SamplingParams(max_tokens=99, ignore_eos=True)
        )
    for _ in range(5):
        steps.step()
    steps.abort_request(list("abcdef"))
    models.assert_greedy(tiny_llama, PROMPT, one(llm))
    assert core.scheduler.kv_cache_manager.usage == 0
    assert len(core.model_executor.driver_worker.worker.model_runner._requests) <= 1


def test_a_request_that_allows_no_token_fails_alone(llm, tiny_llama):
    params = [
        SamplingParams(allowed_token_ids=[9], bad_words=["w9"], prompt_logprobs=0),
        SamplingParams(temperature=0),
    ]
    failed, healthy = (result.outputs[0] for result in generate(llm, [PROMPT] * 2, params))
    assert (failed.finish_reason, list(failed.token_ids)) == ("error", [])
    assert "rules out all" in failed.stop_reason
    models.assert_greedy(tiny_llama, PROMPT, healthy.token_ids)


@pytest.mark.parametrize(
    "options",
    [
        {"extra_args": {"a": 1}},
        {"watermarking": True},
        {"repetition_penalty": 1e-300},
        {"logit_bias": {1: float("nan")}},
        {"seed": 2**70},
        {"skip_reading_prefix_cache": False, "prompt_logprobs": 1},
        {"thinking_token_budget": 4},  # This engine has no reasoning parser.
        {"ignore_eos": True, "structured_outputs": StructuredOutputsParams(choice=["w7"])},
        {"trace_decode_token_ids": [1]},
        {"routed_experts_prompt_start": 1},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_is_not_implemented_is_refused_at_the_door(llm, options):
    with pytest.raises(VLLMValidationError, match=next(iter(options))):
        generate(llm, [PROMPT], **options)


@pytest.mark.parametrize("token", [256, -1, 2**40])
def test_an_id_outside_the_table_is_refused_with_no_tokenizer_too(tiny_llama, token):
    with engine(tiny_llama, skip_tokenizer_init=True) as llm:
        with pytest.raises(VLLMValidationError, match="vocabulary of 256"):
            generate(llm, [PROMPT, [5, token]])
        models.assert_greedy(tiny_llama, PROMPT, one(llm))


def test_a_priority_needs_its_policy(llm):
    with pytest.raises(VLLMValidationError, match="scheduling-policy"):
        llm.generate("w7", priority=[1])


@pytest.mark.parametrize("level", [3, -1])
def test_an_unknown_level_of_sleep_is_refused_and_changes_nothing(llm, tiny_llama, level):
    llm.enqueue({"prompt_token_ids": PROMPT}, SamplingParams(temperature=0, ignore_eos=True))
    llm.llm_engine.step()
    with pytest.raises(ValueError, match="sleep"):
        llm.sleep(level)
    assert not llm.llm_engine.is_sleeping()
    (tokens,) = tokens_of(llm.wait_for_completion(use_tqdm=False))
    assert len(tokens) == 16
    models.assert_greedy(tiny_llama, PROMPT, tokens)


@pytest.mark.parametrize("steps", range(1, 6))
def test_a_reset_of_running_requests_at_any_step_loses_no_prompt_score(llm, tiny_llama, steps):
    prompt = TOKENS[0, :20].tolist()
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, prompt_logprobs=0)
    llm.enqueue({"prompt_token_ids": prompt}, params)
    for _ in range(steps):
        llm.llm_engine.step()
    assert llm.reset_prefix_cache(reset_running_requests=True)
    (result,) = llm.wait_for_completion(use_tqdm=False)
    given = [row[t].logprob for row, t in zip(result.prompt_logprobs[1:], prompt[1:], strict=True)]
    assert_close(given, log_softmax(models.reference_logits(tiny_llama)[0])[range(19), prompt[1:]])
    models.assert_greedy(tiny_llama, prompt, result.outputs[0].token_ids)


def test_a_beam_ends_at_any_of_the_models_end_tokens(tiny_llama, tmp_path):
    from vllm.sampling_params import BeamSearchParams

    prompt = [1, 7, 8]
    first = int(models.reference_logits(tiny_llama, [prompt])[0, -1].argmax())
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, first]}))
    with engine(folder) as llm:
        for ignore_eos, length in (False, 1), (True, 4):
            params = BeamSearchParams(1, 4, ignore_eos=ignore_eos, length_penalty=0)
            (result,) = llm.beam_search([{"prompt_token_ids": prompt}], params)
            assert len(result.sequences[0].tokens) == len(prompt) + length
