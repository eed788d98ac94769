"""What agents ask of a rollout: calls from many threads, stop strings, and turns."""

import concurrent.futures
import contextlib
import io
import threading

import numpy as np
import pytest
import sentencepiece
from flax import nnx
from tunix.rl.rollout.vllm_rollout import VllmRollout

from maxtext_vllm import ConfigError, MaxTextRollout, initialize
from tests.helpers import models, rl
from tests.helpers.models import TOKENS, assert_close

ROOMY = {"rollout_vllm_max_num_seqs": 16, "rollout_vllm_max_num_batched_tokens": 64}
PROMPTS = [TOKENS[0, n : n + 4].tolist() for n in range(16)]


def config_of(sampling=None, **changes):
    sampling = {"ignore_eos": True, **(sampling or {})}
    return rl.rollout_config(**ROOMY, rollout_vllm_sampling_kwargs=sampling, **changes)


def greedy(**sampling):
    return config_of(sampling, temperature=0.0)


@pytest.fixture(scope="module")
def shared(tiny_llama):
    return MaxTextRollout(rl.actor_of(tiny_llama), rl.tokenizer_of(tiny_llama), None, config_of())


@pytest.fixture
def actor(tiny_llama):
    return rl.actor_of(tiny_llama)


@pytest.fixture
def rollout(shared, actor):
    shared.update_params(nnx.state(actor))
    return shared


def sampling(rollout, config, *prompts):
    def call():
        output = rollout.generate(None, config, prompt_token_ids=prompts)
        return [row.tolist() for row in output.tokens]

    return call


@contextlib.contextmanager
def engine_held(rollout):
    entered, go = threading.Event(), threading.Event()
    holder = threading.Thread(
        target=rollout._calls.run, args=[lambda call: (entered.set(), go.wait())]
    )
    holder.start()
    entered.wait()
    try:
        yield
    finally:
        go.set()


def together(rollout, calls):
    with concurrent.futures.ThreadPoolExecutor(len(calls)) as pool, engine_held(rollout):
        return rl.queue_up(rollout, pool, calls)


def test_sixteen_threads_take_the_steps_of_one_call_and_give_its_tokens(rollout, tiny_llama):
    with rl.recorded_steps(rollout._runner) as at_once:
        expected = sampling(rollout, greedy(), *PROMPTS)()
    with rl.recorded_steps(rollout._runner) as steps:
        futures = together(rollout, [sampling(rollout, greedy(), prompt) for prompt in PROMPTS])
    assert [future.result()[0] for future in futures] == expected
    assert steps == at_once == [[4] * 16] + [[1] * 16] * 5
    models.assert_greedy(tiny_llama, PROMPTS[3], expected[3])


def test_a_call_joins_one_that_is_running_and_leaves_before_it(rollout):
    long = sampling(rollout, config_of(max_tokens_to_generate=12), PROMPTS[0])
    futures = []

    def arrive(count):
        if count == 2:
            futures.extend(rl.queue_up(rollout, pool, [sampling(rollout, greedy(), PROMPTS[1])]))
        if count == 10:
            futures[0].result(60)

    with (
        concurrent.futures.ThreadPoolExecutor() as pool,
        rl.recorded_steps(rollout._runner, before=arrive) as steps,
    ):
        long()
    assert [len(step) for step in steps] == [1] * 3 + [2] * 6 + [1] * 3


def test_a_sync_or_a_close_waits_for_earlier_calls_and_later_ones_wait_for_it(rollout, tiny_llama):
    new = rl.actor_of(tiny_llama)
    rl.perturb(new)
    call = sampling(rollout, greedy(), rl.PROMPTS[0])
    old_tokens = call()
    futures = together(
        rollout, [call, lambda: rollout.update_params(nnx.state(new)), call, rollout.close, call]
    )
    before, _, between, _, after = (future.result() for future in futures)
    assert before == old_tokens != between == after == call()
    assert rl.gap(rollout, new, config_of()) < 1e-4


def test_a_call_that_fails_fails_alone(rollout, actor, tiny_llama):
    table = actor.base.token_embedder.embedding
    table[...] = table[...].at[255].set(np.nan)
    rollout.update_params(nnx.state(actor))
    stuck = greedy(allowed_token_ids=[7], bad_words=["w7"])
    failures = [
        (greedy(), [[7, 8], [7, 255]], FloatingPointError, "not finite"),
        (greedy(), [[7], [256]], ValueError, "vocabulary"),
        (greedy(), [[7, np.nan, 8]], ValueError, "whole numbers"),
        (greedy(logit_bias={999: 1}), [[7]], Exception, "logit_bias"),
        (stuck, [[7]], ValueError, "rules out"),
    ]
    good = sampling(rollout, greedy(), [7, 8])
    bad = [sampling(rollout, config, *prompts) for config, prompts, _, _ in failures]
    first, *failed, last = together(rollout, [good, *bad, good])
    for future, (_, _, kind, message) in zip(failed, failures, strict=True):
        with pytest.raises(kind, match=message):
            future.result()
    assert first.result() == last.result() and len(first.result()[0]) == 6
    models.assert_greedy(tiny_llama, [7, 8], first.result()[0])
    assert not rollout._llm.llm_engine.has_unfinished_requests()


def test_threads_with_one_prompt_and_one_seed_get_different_samples(rollout):
    call = sampling(rollout, config_of(seed=0, temperature=1.5), PROMPTS[0])
    assert len({str(future.result()) for future in together(rollout, [call] * 8)}) == 8


def test_in_server_mode_the_order_of_arrival_changes_no_sample(actor):
    config = config_of(seed=0, temperature=1.5, rollout_vllm_server_mode=True)
    one_call, threads = (MaxTextRollout(actor, None, None, config) for _ in range(2))
    prompts = PROMPTS[:2] * 4
    seen = set()
    for sync in False, True, False:
        expected = sampling(one_call, config, *prompts)()
        arriving = sorted(prompts, reverse=sync)
        futures = together(threads, [sampling(threads, config, prompt) for prompt in arriving])
        found = [future.result()[0] for future in futures]
        assert sorted(zip(arriving, found, strict=True)) == sorted(
            zip(prompts, expected, strict=True)
        )
        seen |= set(map(tuple, found))
        for rollout in (one_call, threads) if sync else ():
            rollout.update_params(nnx.state(actor))
    assert len(seen) == 24
    waiting = config_of(
        rollout_vllm_server_mode=True, rollout_vllm_server_mode_submission_threshold=8
    )
    with pytest.raises(ConfigError, match="submission_threshold"):
        sampling(threads, waiting, [7])()


@pytest.mark.parametrize("family", ["llama3.1", "gemma3", "qwen3.5"])
def test_a_turn_computes_only_what_follows_the_last_full_page(family, tmp_path):
    folder = models.copy_of(family, tmp_path / "m")
    config = config_of(temperature=0.0, max_tokens_to_generate=30)
    rollout = MaxTextRollout(rl.actor_of(folder), models.write_tokenizer(folder), None, config)
    history = TOKENS[0, :10].tolist()
    for cached in 0, 32, 64:
        with rl.recorded_steps(rollout._runner) as steps:
            (tokens,) = sampling(rollout, config, history)()
        assert sum(map(sum, steps)) == len(history) - cached + 29
        models.assert_greedy(folder, history, tokens)
        history += [*tokens, 7, 8, 9]


def test_a_turn_that_a_stop_string_ended_is_reused_too(rollout):
    config = config_of({"stop": ["w"], "min_tokens": 25}, max_tokens_to_generate=40)
    prompt = TOKENS[0, :10].tolist()
    (tokens,) = sampling(rollout, config, prompt)()
    assert len(tokens) < 40
    with rl.recorded_steps(rollout._runner) as steps:
        sampling(rollout, greedy(), [*prompt, *tokens, 7])()
    assert steps[0] == [10 + len(tokens) + 1 - 32]


def test_stop_strings_and_bad_words_give_what_the_stock_rollout_gives(rollout, actor, tiny_llama):
    words = rollout.generate(["w7 w8"], greedy()).text[0].split()
    config = rl.rollout_config(
        temperature=0.0,
        rollout_vllm_model_version=str(tiny_llama),
        rollout_vllm_server_mode=True,
    )
    stock = VllmRollout(actor, rl.tokenizer_of(tiny_llama), 128, rl.mesh_of([0]), config)
    cases = [
        ({"stop": [f"{words[2]} {words[3][:2]}"]}, 4),  # It ends within a token.
        ({"stop": ["never", f" {words[0]}"]}, 1),  # With the space after the prompt.
        ({"stop": [f"w8 {words[0]}"]}, 6),  # The prompt is not searched.
        ({"stop": ["w"], "min_tokens": 2}, 3),
        ({"bad_words": [f"{words[1]} {words[2]}"]}, 6),
    ]
    try:
        for options, length in cases:
            theirs = stock.generate(["w7 w8", "w9"], config, **options)
            ours = rollout.generate(["w7 w8", "w9"], greedy(**options, ignore_eos=False))
            assert len(ours.tokens[0]) == length
            assert ours.text == theirs.text
            assert list(map(list, ours.tokens)) == list(map(list, theirs.tokens))
            assert_close(np.concatenate(ours.logprobs), np.concatenate(theirs.logprobs))
    finally:
        stock._sampler.stop()
    assert ours.text[0].split()[:2] == words[:2] and ours.text[0].split()[2] != words[2]


def test_a_stop_string_can_be_cut_from_the_text_and_can_be_a_special_token(rollout):
    words = rollout.generate(["w7 w8"], greedy()).text[0].split()
    cut = rollout.generate(["w7 w8"], greedy(stop=f" {words[2]}", include_stop_str_in_output=False))
    assert cut.text == [" ".join(words[:2])]
    assert len(cut.tokens[0]) == len(cut.logprobs[0]) == 3
    assert rollout.generate(["w7"], greedy(stop="<s>", logit_bias={1: 99})).text == ["<s>"]


def test_maxtexts_stop_strings_with_sentencepiece_and_a_character_of_several_tokens(tmp_path):
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a b"]),
        model_writer=proto,
        model_type="char",
        vocab_size=262,
        byte_fallback=True,
        minloglevel=2,
    )
    tokenizer = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    actor = rl.actor_of(models.random_model(tmp_path, "llama", vocab_size=264))
    settings = initialize(stop_strings=["é"])
    rollout = MaxTextRollout(actor, tokenizer, None, config_of(), config=settings)
    first, second = tokenizer.encode("é")[-2:]
    in_turn = greedy(logit_bias={first: 200, second: 100}, repetition_penalty=10)
    beyond_the_tokenizer = sampling(rollout, greedy(logit_bias={263: 99}), [5])
    good, bad = together(rollout, [lambda: rollout.generate(["a"], in_turn), beyond_the_tokenizer])
    assert good.result().text == ["é"] and good.result().tokens[0].tolist() == [first, second]
    assert isinstance(bad.exception(), IndexError)
