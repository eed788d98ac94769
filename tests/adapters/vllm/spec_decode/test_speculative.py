"""Drafts change how many tokens a step gives, and never which."""

import collections
import json

import numpy as np
import pytest
import scipy.stats
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import StructuredOutputsParams

from maxtext_vllm import MaxTextRollout
from maxtext_vllm.adapters.vllm.worker.outputs import StepOutput
from tests.helpers import loras, models, rl
from tests.helpers.drafts import FEW, PROMPTS, by_model, counts, drafting
from tests.helpers.engines import core_of, engine, generate, tokens_of
from tests.helpers.experts import assert_experts
from tests.helpers.models import Fixture, assert_close, slow_unless

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}


def assert_same(actual, expected, tolerance=2e-4):
    assert tokens_of(actual) == tokens_of(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        for first, second in zip(ours.outputs, theirs.outputs, strict=True):
            assert (first.finish_reason, first.text) == (second.finish_reason, second.text)
            for step, same in zip(first.logprobs or (), second.logprobs or (), strict=True):
                assert_close(
                    [step[t].logprob for t in same], [v.logprob for v in same.values()], tolerance
                )


OPTIONS = {
    "greedy": {"temperature": 0, "logprobs": 2, "prompt_logprobs": 0, **FEW},
    "sampled": {"seed": 1, "n": 2, "top_k": 2, "logprobs": 0, **FEW},
    "free": {"seed": 2, "temperature": 0.7, "logprob_token_ids": [5, 6]},
    "penalties": {"seed": 3, "frequency_penalty": 0.3, "repetition_penalty": 1.2, **FEW},
    "min_p and a bias": {"seed": 8, "min_p": 0.3, "logit_bias": {8: 1.5}, **FEW},
    "bad words": {"seed": 4, "bad_words": ["w7 w7"], **FEW},
    "stops": {"seed": 5, "stop_token_ids": [9], "min_tokens": 12, **FEW},
    "stop string": {"seed": 6, "stop": "w8 w7 w9", **FEW},
    "to the last position": {"seed": 7, "max_tokens": None, **FEW},
}


def with_every_option(llm):
    params = [
        SamplingParams(**{"max_tokens": 24, "ignore_eos": True, **o}) for o in OPTIONS.values()
    ]
    pairs = [(prompt, each) for each in params for prompt in PROMPTS]
    return generate(llm, *map(list, zip(*pairs, strict=True)))


@pytest.fixture(scope="module")
def undrafted(tiny_llama):
    with engine(tiny_llama) as llm:
        return with_every_option(llm)


@pytest.fixture(scope="module")
def near(tiny_llama, tmp_path_factory):
    """A model that often agrees with the target."""
    return loras.peft_adapter(tiny_llama, tmp_path_factory.mktemp("near"), size=0.02)


ENGINES = {
    "accelerator": {"accelerator": True},
    "accelerator, not async": {"accelerator": True, "async_scheduling": False},
}


@pytest.mark.parametrize("way", ["ngram", "draft_model", *(slow_unless(False, e) for e in ENGINES)])
def test_every_option_gives_the_same_tokens_and_logprobs(way, tiny_llama, near, undrafted):
    config = NGRAM if way == "ngram" else by_model(near.merged, max_model_len=100)
    with drafting(tiny_llama, config, num_gpu_blocks_override=14, **ENGINES.get(way, {})) as llm:
        before = counts(llm)
        assert_same(with_every_option(llm), undrafted)
        drafted, accepted = counts(llm) - before
        preemptions = next(m for m in llm.get_metrics() if m.name == "vllm:num_preemptions")
    assert 20 < accepted < drafted and preemptions.value


@pytest.mark.parametrize("accelerator", [False, slow_unless(False, True)])
def test_a_model_that_drafts_for_itself_is_always_right(accelerator, tiny_llama):
    """So its cache is right too: in chunks, on prefix hits, after a sleep, and when it samples."""
    with drafting(tiny_llama, by_model(tiny_llama), accelerator) as llm:
        before = counts(llm)
        (first,) = generate(llm, PROMPTS[:1], max_tokens=26)
        turn = [*PROMPTS[0], *first.outputs[0].token_ids, 5]
        (second,) = generate(llm, [turn], max_tokens=9, temperature=0.9, top_p=0.9, seed=0)
        llm.sleep(1)
        llm.wake_up()
        generate(llm, PROMPTS, max_tokens=9)
        drafted, accepted = counts(llm) - before
    assert second.num_cached_tokens == 64
    assert drafted == accepted == 18 + 4 * 6
    models.assert_greedy(tiny_llama, PROMPTS[0], first.outputs[0].token_ids)


def p_value(llm, folder):
    """Of the first three tokens' joint distribution. The prompt has a draft for any of them."""
    prompt = [7, 7, 8, 8, 7, 9, 9, 8, 9, 7, 5]
    allowed = FEW["allowed_token_ids"]
    params = SamplingParams(n=300, seed=0, temperature=2.0, max_tokens=4, **FEW)
    seen = collections.Counter(tuple(t[:3]) for t in tokens_of(generate(llm, [prompt], params)))
    texts = [(a, b, c) for a in allowed for b in allowed for c in allowed]
    logits = models.reference_logits(folder, [[*prompt, *text[:2]] for text in texts])
    steps = models.log_softmax(logits[:, -3:, allowed].astype(float) / 2.0)
    chosen = np.take_along_axis(steps, np.array(texts)[..., None] - allowed[0], axis=-1)
    expected = np.exp(chosen.sum(axis=(1, 2))) * params.n
    return scipy.stats.chisquare([seen[text] for text in texts], expected).pvalue


@pytest.mark.slow
def test_samples_have_the_targets_distribution(tiny_llama, monkeypatch):
    accept = StepOutput._accept

    def accept_every_draft(self, block, sampled):
        held = [
            self._requests[id_].tokens[at]
            for id_, at in zip(block.ids, block.positions, strict=True)
        ]
        pairs = zip(held, np.asarray(block.tokens), strict=False)
        block.tokens = [token if draft < 0 else draft for draft, token in pairs]
        return accept(self, block, sampled)

    with drafting(tiny_llama, NGRAM) as llm:
        assert p_value(llm, tiny_llama) > 0.01
        monkeypatch.setattr(StepOutput, "_accept", accept_every_draft)
        assert p_value(llm, tiny_llama) < 1e-9


CASES = {
    "qwen3.5": {},
    "gemma3": {"tensor_parallel_size": 2},
    "deepseek3": {"enable_return_routed_experts": True},
}


@pytest.mark.parametrize("method", ["ngram", "draft_model", "accelerator"])
@pytest.mark.parametrize(
    "family", [slow_unless(False, family, in_ci=family != "gemma3") for family in CASES]
)
def test_recurrent_state_windows_meshes_and_experts(family, method, tiny_llama):
    fixture = Fixture(family)
    itself = family == "gemma3" and method != "ngram"
    config = NGRAM if method == "ngram" else by_model(fixture.hf if itself else tiny_llama)
    options = {"max_tokens": 50, "logprobs": 0, "detokenize": False, **FEW}
    arguments = CASES[family] | ENGINES.get(method, {})
    with drafting(fixture.hf, config, skip_tokenizer_init=True, **arguments) as llm:
        before = counts(llm)
        results = generate(llm, PROMPTS, **options)
        turn = [*PROMPTS[0], *results[0].outputs[0].token_ids]
        results += generate(llm, [turn], **options | {"max_tokens": 9})
        drafted, accepted = counts(llm) - before
    assert results[-1].num_cached_tokens > len(PROMPTS[0])
    assert accepted and (accepted == drafted) == itself
    for result in results:
        (output,) = result.outputs
        rows = models.reference_rows(fixture.hf, result.prompt_token_ids, output.token_ids)
        assert list(output.token_ids) == (7 + rows[:, 7:10].argmax(-1)).tolist()
        given = [step[t].logprob for t, step in zip(output.token_ids, output.logprobs, strict=True)]
        assert_close(given, models.log_softmax(rows)[:, 7:10].max(-1), fixture.tolerance)
        if family == "deepseek3":
            assert_experts(fixture.hf, result)


@pytest.mark.slow
def test_with_an_adapter(tiny_llama, near):
    params = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
    adapters = [LoRARequest("near", 1, str(near.adapter)), None]
    with drafting(tiny_llama, by_model(tiny_llama), enable_lora=True) as llm:
        results = llm.generate(
            [{"prompt_token_ids": PROMPTS[0]}] * 2, params, lora_request=adapters
        )
    for folder, tokens in zip([near.merged, tiny_llama], tokens_of(results), strict=True):
        models.assert_greedy(folder, PROMPTS[0], tokens)
    assert len(set(map(tuple, tokens_of(results)))) == 2


@pytest.mark.slow
def test_grammars_and_thinking_budgets(smollm, tmp_path):
    from tests.helpers import servers

    folder = servers.tiny_model(tmp_path, smollm)
    schema = {"type": "array", "items": {"enum": ["cat", "dog"]}, "minItems": 6, "maxItems": 6}
    grammars = [
        {"json": schema},
        {"regex": "(one two |three ){8}"},
        {"grammar": 'root ::= ("a b " | "c "){9}'},
    ]
    params = [
        SamplingParams(seed=seed, max_tokens=80, structured_outputs=StructuredOutputsParams(**each))
        for seed, each in enumerate(grammars)
    ]
    params.append(SamplingParams(seed=0, max_tokens=40, thinking_token_budget=7, **FEW))
    prompts = [json.dumps(["cat", "dog"] * 3) + " one two three a b c\n<think>"] * len(params)
    arguments = {
        "reasoning_config": {"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"}
    }
    with engine(folder, **arguments) as llm:
        expected = llm.generate(prompts, params)
    assert "</think>" in expected[-1].outputs[0].text
    for config, accelerator in (NGRAM, False), (by_model(folder), False), (by_model(folder), True):
        with drafting(folder, config, accelerator, **arguments) as llm:
            before = counts(llm)
            assert_same(llm.generate(prompts, params), expected)
            assert (counts(llm) - before).all()


@pytest.mark.slow
def test_a_rollout_gives_the_same_samples(tiny_llama, near):
    actor = rl.actor_of(tiny_llama)
    outputs = []
    for speculative in {}, {"speculative_config": by_model(near.merged)}:
        kwargs = {"enforce_eager": True, **speculative}
        config = rl.rollout_config(seed=0, max_tokens_to_generate=20, rollout_vllm_kwargs=kwargs)
        rollout = MaxTextRollout(actor, None, None, config)
        outputs.append(rollout.generate(None, config, prompt_token_ids=rl.PROMPTS))
    assert core_of(rollout._llm).scheduler.num_spec_tokens == 3
    plain, drafted = outputs
    assert [row.tolist() for row in drafted.tokens] == [row.tolist() for row in plain.tokens]
    assert_close(np.concatenate(drafted.logprobs), np.concatenate(plain.logprobs))


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        ({"method": "medusa", "model": "x"}, {}, "method medusa"),
        (NGRAM, {"async_scheduling": True}, "--async-scheduling"),
        (
            NGRAM | {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2.0},
            {},
            "rejection_sample_method",
        ),
        (by_model(Fixture("llama3.1").hf, quantization="fp8"), {}, "quantization"),
        (
            by_model(Fixture("llama3.1").hf, draft_tensor_parallel_size=1),
            {"tensor_parallel_size": 2},
            "target's mesh",
        ),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(tiny_llama, config, arguments, message):
    with pytest.raises(ValueError, match=message), drafting(tiny_llama, config, **arguments):
        pass
