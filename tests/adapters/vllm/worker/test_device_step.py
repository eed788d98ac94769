"""An accelerator's step, which runs on any device: three programs, fed by the device itself."""

import collections

import jax
import pytest
from vllm import SamplingParams

from maxtext_vllm.adapters.vllm.worker.outputs import StepOutput
from maxtext_vllm.backends.base import Backend
from tests.helpers import models
from tests.helpers.engines import engine, generate, runner_of, tokens_of
from tests.helpers.models import TOKENS, Fixture
from tests.helpers.runners import serving_on

FOLDER = Fixture("llama3.1").hf
PROMPTS = [TOKENS[0, :30], TOKENS[1, :5], TOKENS[1, 9:29]]
FLAGS = {"skip_tokenizer_init": True, "max_num_batched_tokens": 8}


@pytest.fixture(scope="module")
def llm():
    with (
        serving_on(Backend("gpu")),
        engine(FOLDER, async_scheduling=True, enforce_eager=False, **FLAGS) as started,
    ):
        yield started


def mixed_requests():
    options = (
        {"temperature": 0, "frequency_penalty": 1.5, "repetition_penalty": 1.2},
        {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "seed": 1, "logprobs": 3},
        {"temperature": 1, "seed": 2, "logit_bias": {7: 2}, "prompt_logprobs": 1},
    )
    return [SamplingParams(max_tokens=20, ignore_eos=True, **each) for each in options]


def test_a_step_starts_before_the_last_ones_tokens_reach_the_host(llm, monkeypatch):
    events = []
    runner = runner_of(llm)
    forward = runner.forward
    collect = StepOutput._collect
    monkeypatch.setattr(runner, "forward", lambda *given: events.append("F") or forward(*given))
    monkeypatch.setattr(StepOutput, "_collect", lambda self: events.append("C") or collect(self))
    (tokens,) = tokens_of(generate(llm, PROMPTS[1:2], max_tokens=5))
    assert "".join(events) == "F" + "FC" * 4 + "C"
    models.assert_greedy(FOLDER, PROMPTS[1], tokens)


def test_a_step_is_three_programs(llm, tmp_path):
    params = SamplingParams(max_tokens=6, ignore_eos=True, top_p=0.9, logprobs=2, min_tokens=3)
    with jax.profiler.trace(tmp_path):
        generate(llm, PROMPTS[1:2], params)
    profile = jax.profiler.ProfileData.from_file(str(next(tmp_path.rglob("*.xplane.pb"))))
    events = (event for plane in profile.planes for line in plane.lines for event in line.events)
    calls = collections.Counter(e.name for e in events if e.name.startswith("PjitFunction"))
    assert len(calls) == 3 and len(set(calls.values())) == 1


def test_it_gives_the_tokens_of_a_host_that_waits_and_compiles_nothing(llm, compilations):
    fed_on_device = tokens_of(generate(llm, PROMPTS, mixed_requests()))
    assert compilations == []
    with serving_on(Backend()), engine(FOLDER, async_scheduling=False, **FLAGS) as waiting:
        assert tokens_of(generate(waiting, PROMPTS, mixed_requests())) == fed_on_device


def test_a_preempted_request_goes_on_from_a_token_that_was_still_on_the_device():
    flags = FLAGS | {"num_gpu_blocks_override": 7, "max_model_len": 80, "disable_log_stats": False}
    with serving_on(Backend("gpu")), engine(FOLDER, async_scheduling=True, **flags) as llm:
        results = tokens_of(generate(llm, PROMPTS, max_tokens=40))
        (preemptions,) = (m for m in llm.get_metrics() if m.name == "vllm:num_preemptions")
    assert preemptions.value > 0
    for prompt, tokens in zip(PROMPTS, results, strict=True):
        models.assert_greedy(FOLDER, prompt, tokens)
