"""Random requests, through engines that cross every feature, against transformers.

Each engine has two adapters and one slot for them, and the least KV cache that vLLM accepts. Each
request that is not aborted must end, with transformers' log-probabilities, tokens and text.
"""

import collections
import dataclasses
import itertools
import os

import numpy as np
import pytest
import regex
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import StructuredOutputsParams

from maxtext_vllm.adapters.vllm.scheduler import AsyncScheduler
from tests.helpers import byte_tokens, loras, models
from tests.helpers.byte_tokens import EOS, SIZE, spelling
from tests.helpers.drafts import stepping_as
from tests.helpers.engines import core_of, engine

LONGEST = 160
UNFINISHED = "\N{REPLACEMENT CHARACTER}"
IDS = {"vocab_size": SIZE, "eos_token_id": EOS, "bos_token_id": 257, "pad_token_id": 256}
CACHES = {
    "full": ("llama", {}),
    "window": (
        "olmo3",
        {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "recurrent": (
        "qwen3_5_text",
        {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
        },
    ),
}
DRAFTS = {
    "none": None,
    "ngram": {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3},
    "model": {"method": "draft_model"},
}
PATTERNS = ["(a|b|é|€){5,30}", "[ab]{3} (€ )+b", "(ab)+"]
FEW = [*b"ab \n\xe2\x82\xac", *range(259, SIZE)]  # So that answers repeat, and hold characters.


@dataclasses.dataclass
class Weights:
    """A model and its adapters. `merged` has transformers' folder for each adapter, or None."""

    base: object
    adapters: list
    merged: dict


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    made = {}

    def of(cache):
        if cache not in made:
            root = tmp_path_factory.mktemp(cache)
            model_type, fields = CACHES[cache]
            base = models.random_model(root / "base", model_type, **IDS, **fields)
            byte_tokens.byte_level().save_pretrained(base)
            pair = {n: loras.peft_adapter(base, root / str(n), seed=n) for n in (1, 2)}
            adapters = [LoRARequest(str(n), n, str(each.adapter)) for n, each in pair.items()]
            merged = {None: base} | {n: each.merged for n, each in pair.items()}
            made[cache] = Weights(base, adapters, merged)
        return made[cache]

    return of


@dataclasses.dataclass
class Asked:
    prompt: list
    params: SamplingParams
    adapter: LoRARequest | None
    abort_after: int | None  # Steps.


def random_request(rng, stems, adapters):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def sometimes(chance):
        return rng.random() < chance

    stem = pick(*stems)[: pick(0, 15, 16, 33, 64, 100, LONGEST - 9)]
    end = pick(b"", b"", "€".encode(), "€".encode()[:2], "本".encode()[:1], UNFINISHED.encode())
    prompt = [*stem, *rng.choice(FEW, rng.integers(1, 6)).tolist(), *end]
    options = {"max_tokens": pick(1, 2, 9, 17, 40, None), "logprobs": 0}
    options |= pick({"temperature": 0}, {"seed": int(rng.integers(99)), "min_p": pick(0, 0.3)})
    if sometimes(0.3):
        options["structured_outputs"] = StructuredOutputsParams(regex=pick(*PATTERNS))
    else:
        options["allowed_token_ids"] = pick(FEW, FEW, [*FEW, EOS], None)
        options["stop"] = pick(None, None, ["\n"], ["€", "ab a"])
    if sometimes(0.2):
        options["logit_bias"] = {int(rng.choice(FEW)): 2.0}
    if sometimes(0.1):
        options["prompt_logprobs"] = 0
    abort_after = int(rng.integers(12)) if sometimes(0.1) else None
    return Asked(prompt, SamplingParams(**options), pick(None, *adapters), abort_after)


def serve(llm, rng, asked):
    """Requests arrive a few steps apart. Gives the result of each that was not aborted."""
    engine = llm.llm_engine
    arrivals = collections.deque(enumerate(asked))
    aborts = collections.defaultdict(list)
    results = {}
    quiet = 0
    for step in itertools.count():
        while arrivals and engine.get_num_unfinished_requests() < 8 and rng.random() < 0.5:
            number, each = arrivals.popleft()
            prompt = {"prompt_token_ids": each.prompt}
            engine.add_request(str(number), prompt, each.params, lora_request=each.adapter)
            if each.abort_after is not None:
                aborts[step + each.abort_after].append(str(number))
        engine.abort_request(aborts.pop(step, []))
        if not (arrivals or engine.has_unfinished_requests()):
            return results
        outputs = engine.step()
        quiet = 0 if outputs else quiet + 1
        assert quiet < 5000, "the requests that are left wait for ever"
        results |= {int(result.request_id): result for result in outputs if result.finished}
    raise AssertionError


def allowed_tokens(params, before):
    if not params.structured_outputs:
        return params.allowed_token_ids or range(SIZE)
    pattern = regex.compile(params.structured_outputs.regex.encode())
    text = b"".join(map(spelling, before))
    words = (token for token in range(SIZE) if spelling(token))
    going_on = [token for token in words if pattern.fullmatch(text + spelling(token), partial=True)]
    return going_on + [EOS] * bool(pattern.fullmatch(text))


def expected_text(tokenizer, prompt, tokens):
    before, after = (
        tokenizer.decode(each, skip_special_tokens=True) for each in (prompt, prompt + tokens)
    )
    return after[len(os.path.commonprefix([before, after])) :].rstrip(UNFINISHED)  # noqa: RUF071


def check(asked, result, folder, tokenizer):
    params, prompt = asked.params, asked.prompt
    (output,) = result.outputs
    tokens = list(output.token_ids)
    assert output.finish_reason in ("stop", "length"), output.stop_reason
    logits = models.reference_logits(folder, [prompt + tokens[:-1]])[0]
    scores = models.log_softmax(logits)
    given = [step[token].logprob for step, token in zip(output.logprobs, tokens, strict=True)]
    models.assert_close(given, scores[len(prompt) - 1 :][range(len(tokens)), tokens])
    if params.prompt_logprobs is not None:
        rows = zip(result.prompt_logprobs[1:], prompt[1:], strict=True)
        given = [row[token].logprob for row, token in rows]
        models.assert_close(given, scores[range(len(prompt) - 1), prompt[1:]])

    for biased, bias in (params.logit_bias or {}).items():
        logits[:, biased] += bias
    if params.temperature == 0 or params.min_p:
        margin = 2e-4 - (np.log(params.min_p) if params.temperature else 0)
    else:
        margin = np.inf
    for place, (token, row) in enumerate(zip(tokens, logits[len(prompt) - 1 :], strict=True)):
        allowed = list(allowed_tokens(params, tokens[:place]))
        assert token in allowed and row[token] >= row[allowed].max() - margin, place

    text = expected_text(tokenizer, prompt, tokens)
    earlier = expected_text(tokenizer, prompt, tokens[:-1])
    assert EOS not in tokens[:-1] and not any(stop in earlier for stop in params.stop)
    stops = [(text.index(stop) + len(stop), stop) for stop in params.stop if stop in text]
    assert output.text == (text[: text.index(min(stops)[1])] if stops else text)
    if stops or tokens[-1] == EOS:
        assert output.finish_reason == "stop"
    else:
        assert len(tokens) == min(params.max_tokens or LONGEST, LONGEST - len(prompt))


def least_pages(folder, arguments):
    """vLLM names no number when it refuses a cache, so this is its own sum for one sequence."""
    with engine(folder, **arguments) as llm:
        scheduler = core_of(llm).scheduler
        specs = [group.kv_cache_spec for group in scheduler.kv_cache_config.kv_cache_groups]
        config = scheduler.vllm_config
        return sum(spec.max_memory_usage_bytes(config) // spec.page_size_bytes for spec in specs)


def cross(weights, cache, prefix_caching, drafts, count, seed):
    made = weights(cache)
    arguments = {
        "max_model_len": LONGEST,
        "max_num_batched_tokens": 32,
        "enable_prefix_caching": prefix_caching,
        "enable_lora": True,
        "disable_log_stats": False,
    }
    if config := DRAFTS[drafts]:
        model = {"model": str(weights("full").base)} if drafts == "model" else {}
        arguments["speculative_config"] = {"num_speculative_tokens": 3, **config, **model}
    pages = least_pages(made.base, {**arguments})
    rng = np.random.default_rng(seed)
    stems = [rng.choice(FEW, LONGEST).tolist() for _ in range(2)]
    asked = [random_request(rng, stems, made.adapters) for _ in range(count)]
    with engine(made.base, num_gpu_blocks_override=pages + 1, **arguments) as llm:
        results = serve(llm, rng, asked)
        tokenizer = llm.get_tokenizer()
        metrics = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
        assert core_of(llm).scheduler.get_kv_cache_usage() == 0
    for number, each in enumerate(asked):
        assert number in results or each.abort_after is not None
        if number in results:
            folder = made.merged[each.adapter and each.adapter.lora_int_id]
            check(each, results[number], folder, tokenizer)
    print(len(results), "of", count, "answered;", metrics["vllm:num_preemptions"], "preemptions")
    assert metrics["vllm:num_preemptions"]
    assert bool(metrics["vllm:prefix_cache_hits"]) == prefix_caching
    assert drafts == "none" or metrics["vllm:spec_decode_num_accepted_tokens"]


@pytest.mark.parametrize(
    ("cache", "prefix_caching", "drafts"),
    [
        pytest.param("recurrent", False, "none", marks=pytest.mark.slow),
        ("recurrent", True, "ngram"),
        ("window", True, "none"),
    ],
)
def test_a_few_requests(weights, cache, prefix_caching, drafts):
    cross(weights, cache, prefix_caching, drafts, count=50, seed=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cache", "accelerator"),
    [
        pytest.param("recurrent", False, marks=pytest.mark.exhaustive),
        ("recurrent", True),
        pytest.param("window", True, marks=pytest.mark.exhaustive),
    ],
)
def test_a_draft_model_under_async_scheduling(weights, cache, accelerator):
    with stepping_as(accelerator):
        cross(weights, cache, True, "model", count=50, seed=0)


@pytest.mark.slow
def test_requests_that_sit_out_steps_between_their_drafts(weights, monkeypatch):
    """Their drafts outlive others' on the device, and vLLM masks their grammars without them."""
    schedule = AsyncScheduler.schedule
    rng = np.random.default_rng(0)

    def scheduling(self, *arguments):
        everyone = rng.random() < 0.2
        for request in self.running:
            if everyone or rng.random() < 0.3:
                request.next_decode_eligible_step = self.current_step + 2
        return schedule(self, *arguments)

    monkeypatch.setattr(AsyncScheduler, "schedule", scheduling)
    with stepping_as(accelerator=True):
        cross(weights, "window", True, "model", count=50, seed=1)


CROSSES = list(itertools.product(CACHES, (True, False), DRAFTS))


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(("cache", "prefix_caching", "drafts"), CROSSES)
def test_2250_requests(weights, cache, prefix_caching, drafts):
    seed = 1 + CROSSES.index((cache, prefix_caching, drafts))
    cross(weights, cache, prefix_caching, drafts, count=2250 // len(CROSSES), seed=seed)
