"""A further sample of a prompt computes only the prompt's last token, and loses nothing by it."""

import collections

import numpy as np
import pytest
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from tests.helpers import loras, models
from tests.helpers.drafts import FEW, counts, drafting
from tests.helpers.engines import core_of, engine, generate, runner_of, tokens_of
from tests.helpers.experts import assert_experts
from tests.helpers.models import Fixture, assert_close, slow_unless

PLAIN = {"skip_tokenizer_init": True, "max_model_len": 256, "max_num_batched_tokens": 64}
DENSE = Fixture("llama3.1").hf
GROUP = 3


def prompt_of(length):
    return np.random.default_rng(length).integers(3, 256, length).tolist()


def sampling(seed, max_tokens=4, **options):
    return SamplingParams(seed=seed, max_tokens=max_tokens, ignore_eos=True, logprobs=0, **options)


def sample(llm, prompts, **options):
    return generate(llm, prompts, [sampling(seed, **options) for seed in range(len(prompts))])


def logprobs_of(results):
    return [
        step[token].logprob
        for result in results
        for output in result.outputs
        for token, step in zip(output.token_ids, output.logprobs, strict=True)
    ]


def assert_same(results, expected, tolerance=2e-4):
    assert tokens_of(results) == tokens_of(expected)
    assert_close(logprobs_of(results), logprobs_of(expected), tolerance)


def assert_right(folder, results):
    for result in results:
        (tokens,) = tokens_of([result])
        rows = models.log_softmax(models.reference_rows(folder, result.prompt_token_ids, tokens))
        assert_close(logprobs_of([result]), rows[np.arange(len(tokens)), tokens])


def hits(results):
    return [result.num_cached_tokens for result in results]


def count_work(llm):
    """Counts the tokens that the model computes, and the pages that are copied."""
    runner = runner_of(llm)
    forward, copy_pages = runner.forward, runner.kv_cache.copy_pages
    work = collections.Counter()

    def counted_forward(chunks, *arguments):
        work["tokens"] += sum(len(chunk.token_ids) for chunk in chunks)
        return forward(chunks, *arguments)

    def counted_copies(copies):
        work["copies"] += len(copies)
        copy_pages(copies)

    runner.forward, runner.kv_cache.copy_pages = counted_forward, counted_copies
    return work


def start(llm, id_, prompt, params, steps=0):
    llm.llm_engine.add_request(id_, {"prompt_token_ids": prompt}, params)
    for _ in range(steps):
        llm.llm_engine.step()


def finish(llm):
    results = []
    while llm.llm_engine.has_unfinished_requests():
        results += [result for result in llm.llm_engine.step() if result.finished]
    return sorted(results, key=lambda result: result.request_id)


def assert_nothing_is_held(llm):
    scheduler = core_of(llm).scheduler
    assert scheduler.kv_cache_manager.usage == 0
    assert not scheduler._by_prompt and not scheduler._by_request


CASES = {
    "dense": ("llama3.1", {}, {}),
    "window": ("gpt-oss", {}, {}),
    "recurrent": ("qwen3.5", {}, {}),
    "recurrent-in-step": ("qwen3.5", {}, {"async_scheduling": False}),
    "two-page-sizes": ("gemma4-small", {}, {}),
    "chunks": ("llama4", {"attention_chunk_size": 32}, {}),
    "latent-sharded": ("deepseek3", {}, {"tensor_parallel_size": 2}),
    "fp8": ("llama3.1", {}, {"kv_cache_dtype": "fp8"}),
    "unchunked": ("llama3.1", {}, {"enable_chunked_prefill": False, "max_model_len": 64}),
}


@pytest.mark.parametrize("case", [slow_unless(case in list(CASES)[:3], case) for case in CASES])
def test_a_prompt_is_computed_once_and_no_answer_changes(case, tmp_path):
    """The engine has fewer places than there are samples, so some start after the first ends."""
    name, changes, flags = CASES[case]
    folder = models.copy_of(name, tmp_path / "model", **changes)
    flags = PLAIN | {"max_num_seqs": 2} | flags
    with engine(folder, **flags) as llm:
        page = runner_of(llm).page_size
        lengths = [2, page - 3, page, page + 1, 2 * page + 1, 2 * page + 7, 3 * page]
        prompts = [prompt_of(length) for length in lengths for _ in range(GROUP)]
        work = count_work(llm)
        results = sample(llm, prompts)
        assert work["tokens"] == sum(lengths) + len(lengths) * (GROUP - 1) + 3 * len(prompts)
        assert_nothing_is_held(llm)
    with engine(folder, enable_prefix_caching=False, **flags) as llm:
        work = count_work(llm)
        assert_same(results, sample(llm, prompts), Fixture(name).tolerance)
        assert work == {"tokens": GROUP * sum(lengths) + 3 * len(prompts)}


@pytest.fixture(scope="module")
def warm():
    with engine(DENSE, **PLAIN | {"enforce_eager": False, "max_num_batched_tokens": 16}) as llm:
        yield llm, count_work(llm)


@pytest.fixture
def llm(warm):
    assert warm[0].reset_prefix_cache()
    yield warm[0]
    assert_nothing_is_held(warm[0])


@pytest.fixture
def work(warm):
    warm[1].clear()
    return warm[1]


def test_n_samples_compile_nothing(llm, work, compilations):
    (result,) = generate(llm, [prompt_of(40)], sampling(0, n=6, max_tokens=1))
    assert len(result.outputs) == 6
    assert work["tokens"] == 40 + 5
    assert compilations == []


def test_distinct_prompts_copy_nothing(llm, work):
    sample(llm, [prompt_of(20), prompt_of(21), [*prompt_of(20)[:-1], 1]])
    assert "copies" not in work


def test_a_sample_may_come_after_the_first_has_filled_the_page(llm):
    start(llm, "a", prompt_of(21), sampling(0, max_tokens=30), steps=20)
    start(llm, "b", prompt_of(21), sampling(1))
    results = finish(llm)
    assert hits(results) == [0, 20]
    assert_right(DENSE, results)


@pytest.mark.parametrize("steps", [1, 2, 3])
@pytest.mark.parametrize("event", ["abort", "reset"])
def test_the_first_may_be_aborted_and_the_prefix_cache_dropped(llm, event, steps):
    for seed, id_ in enumerate("abc"):
        start(llm, id_, prompt_of(40), sampling(seed), steps=steps * (id_ == "c"))
    if event == "abort":
        llm.llm_engine.abort_request(["a"])
    else:
        assert llm.reset_prefix_cache(reset_running_requests=True)
        cache = runner_of(llm).kv_cache
        cache.allocate(cache.num_pages)  # As after a weight sync, the old pages are of no use.
    results = finish(llm)
    assert hits(results)[-1] == 39
    assert_right(DENSE, results)


def test_pages_that_were_never_computed_are_not_shared(llm, monkeypatch):
    for seed, id_ in enumerate("ab"):
        start(llm, id_, prompt_of(9), sampling(seed))
    with monkeypatch.context() as patches:
        patches.setattr(core_of(llm).scheduler, "max_num_active_reqs", 1)
        patches.setattr(type(runner_of(llm).weights), "complete", False)
        while not (failed := llm.llm_engine.step()):
            pass
    assert failed[0].outputs[0].finish_reason == "error"
    results = finish(llm)
    assert hits(results) == [0]
    assert_right(DENSE, results)


def test_other_salts_and_prompt_logprobs_share_nothing(llm):
    prompts = [{"prompt_token_ids": prompt_of(9), "cache_salt": salt} for salt in "abab"]
    assert hits(llm.generate(prompts, sampling(0), use_tqdm=False)) == [0, 0, 8, 8]
    results = sample(llm, [prompt_of(9)] * 2, prompt_logprobs=0)
    assert hits(results) == [0, 0]
    assert [len(result.prompt_logprobs) for result in results] == [9, 9]


def test_only_samples_of_one_adapter_share(tmp_path):
    made = loras.peft_adapter(DENSE, tmp_path)
    adapters = [None, LoRARequest("a", 1, str(made.adapter))] * 2
    prompts = [{"prompt_token_ids": prompt_of(9)}] * 4
    with engine(DENSE, enable_lora=True, **PLAIN) as llm:
        results = llm.generate(prompts, sampling(0), lora_request=adapters, use_tqdm=False)
    assert hits(results) == [0, 0, 8, 8]
    assert_right(DENSE, results[::2])
    assert_right(made.merged, results[1::2])


def test_each_token_of_a_copied_page_has_its_experts():
    folder = Fixture("deepseek3").hf
    with engine(folder, enable_return_routed_experts=True, **PLAIN) as llm:
        results = sample(llm, [prompt_of(21)] * 3 + [prompt_of(9)] * 3)
    assert hits(results) == [0, 20, 20, 0, 8, 8]
    for result in results:
        assert_experts(folder, result)


@pytest.mark.parametrize(
    "name", [slow_unless(name == "llama3.1", name) for name in ("llama3.1", "gpt-oss", "qwen3.5")]
)
def test_the_smallest_kv_cache_serves_every_sample(name):
    """Samples are preempted, saved pages are evicted, and the longest leave no room for a copy."""
    folder = Fixture(name).hf
    flags = PLAIN | {"max_model_len": 128, "max_num_batched_tokens": 16}
    with engine(folder, **flags) as llm:
        pages = runner_of(llm).kv_cache.layout.pages_held(128, 32)
    prompts = [prompt_of(length) for length in (9, 40, 107, 120) for _ in range(GROUP)]
    with engine(folder, num_gpu_blocks_override=pages + 1, **flags) as llm:
        results = sample(llm, prompts, max_tokens=30)
        assert_nothing_is_held(llm)
    assert {result.outputs[0].finish_reason for result in results} == {"length"}
    assert_right(folder, results)


def test_a_sample_with_no_room_beside_the_saved_page_computes_its_own():
    """The saved page and its copy would leave no page for the drafts that vLLM pads it with."""
    config = {"method": "ngram", "prompt_lookup_min": 1, "num_speculative_tokens": 3}
    flags = PLAIN | {"max_model_len": 128, "num_gpu_blocks_override": 9}
    with drafting(DENSE, config, **flags) as llm:
        results = sample(llm, [prompt_of(112)] * 2, max_tokens=1)
    assert hits(results) == [0, 96]
    assert_right(DENSE, results)


@pytest.mark.slow
def test_a_recurrent_model_drafts_from_a_copied_state():
    folder = Fixture("qwen3.5").hf
    config = {"method": "ngram", "prompt_lookup_min": 1, "num_speculative_tokens": 3}
    with drafting(folder, config, **PLAIN) as llm:
        page = runner_of(llm).page_size
        for length in page - 1, page, page + 1, page + 6:
            results = sample(llm, [prompt_of(length)] * 3, max_tokens=12, **FEW)
            assert hits(results)[1:] == [length - 1] * 2
            assert_right(folder, results)
        assert counts(llm).all()


@pytest.mark.slow
def test_a_draft_models_pages_are_copied_too():
    """The model drafts for itself, so a draft is rejected only if its KV cache is wrong."""
    config = {"method": "draft_model", "model": str(DENSE), "num_speculative_tokens": 2}
    with drafting(DENSE, config, **PLAIN) as llm:
        results = sample(llm, [prompt_of(12)] * 3, max_tokens=12)
        drafted, accepted = counts(llm)
    assert hits(results) == [0, 11, 11]
    assert_right(DENSE, results)
    assert drafted == accepted == 3 * 7
