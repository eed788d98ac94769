"""With drafts the host still prepares a step while the device works."""

import itertools

import jax
import numpy as np
import pytest
from vllm import SamplingParams

from maxtext_vllm.adapters.vllm.spec_decode.draft_model import ModelDrafter
from maxtext_vllm.adapters.vllm.spec_decode.drafter import Proposal
from maxtext_vllm.adapters.vllm.worker.outputs import StepOutput
from maxtext_vllm.runtime.token_slots import recall
from tests.helpers import draft_heads, loras, models
from tests.helpers.drafts import FEW, PROMPTS, by_model, counts, drafting
from tests.helpers.engines import core_of, generate, runner_of, tokens_of
from tests.helpers.models import Fixture

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def near(tiny_llama, tmp_path_factory):
    """A model that often agrees with the target."""
    return loras.peft_adapter(tiny_llama, tmp_path_factory.mktemp("near"), size=0.02).merged


def watch(llm, monkeypatch):
    """Returns a list that gets each event of a step, as the host comes to it."""
    events = []

    def note(owner, name, event, when=lambda *_: True):
        original = getattr(owner, name)

        def noting(*arguments, **options):
            if when(*arguments):
                events.append(event)
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, noting)

    scheduler = core_of(llm).scheduler
    note(scheduler, "schedule", "schedule", lambda *_: scheduler.get_num_unfinished_requests())
    note(runner_of(llm), "forward", "forward", lambda chunks, _: chunks)
    note(Proposal, "sample", "draft")
    note(Proposal, "fetch", "wait for drafts", lambda proposal: proposal._on_device)
    note(StepOutput, "_collect", "wait for tokens")
    return events


def steady_steps(events):
    """Returns the events of the fourth and the fifth step, with each run of drafts as one."""
    names = [name for name, _ in itertools.groupby(events)]
    starts = [index for index, name in enumerate(names) if name == "schedule"]
    return names[starts[3] : starts[5]]


@pytest.mark.parametrize("method", ["draft_model", "eagle3", "mtp"])
def test_an_accelerator_has_work_whenever_the_host_waits(method, tiny_llama, tmp_path, monkeypatch):
    folder = target = tiny_llama
    config = by_model(tiny_llama)
    if method == "eagle3":
        folder = target = models.random_model(tmp_path / "deep", "llama", num_hidden_layers=12)
        config = by_model(draft_heads.eagle3(target, tmp_path / "head").folder, method=method)
    elif method == "mtp":
        head = draft_heads.mtp("deepseek3", tmp_path / "model")
        folder, target = head.folder, head.target
        config = {"method": method, "num_speculative_tokens": 3}
    with drafting(folder, config, accelerator=True, skip_tokenizer_init=True) as llm:
        events = watch(llm, monkeypatch)
        (tokens,) = tokens_of(generate(llm, PROMPTS[1:2], max_tokens=30, detokenize=False))
    step = ["schedule", "wait for tokens", "forward", "wait for drafts", "draft"]
    assert steady_steps(events) == step * 2
    models.assert_greedy(target, PROMPTS[1], tokens)


def test_a_cpu_drafts_from_known_tokens_and_runs_nothing_for_an_ended_request(
    tiny_llama, monkeypatch
):
    with drafting(tiny_llama, by_model(tiny_llama)) as llm:
        events = watch(llm, monkeypatch)
        (tokens,) = tokens_of(generate(llm, PROMPTS[1:2], max_tokens=29))
        step = ["schedule", "wait for tokens", "draft", "forward", "wait for drafts"]
        assert steady_steps(events) == step * 2
        assert events.count("forward") == 1 + 28 // 4
        events.clear()
        stop = next(at for at in range(2, 29) if tokens[at] not in tokens[:at])
        stopped = generate(llm, PROMPTS[1:2], max_tokens=29, stop_token_ids=[tokens[stop]])
        assert tokens_of(stopped) == [tokens[: stop + 1]]
        assert events.count("forward") == 1 + -(-stop // 4)


def test_a_step_after_one_with_no_drafts_waits_for_nothing_before_it_starts(
    tiny_llama, monkeypatch
):
    config = by_model(tiny_llama, num_speculative_tokens_per_batch_size=[(1, 1, 3), (2, 4, 0)])
    with drafting(tiny_llama, config, accelerator=True) as llm:
        before = counts(llm)
        events = watch(llm, monkeypatch)
        results = tokens_of(generate(llm, PROMPTS[1:], max_tokens=12))
        assert not (counts(llm) - before).any()
    assert steady_steps(events) == ["schedule", "forward", "wait for tokens"] * 2
    for prompt, tokens in zip(PROMPTS[1:], results, strict=True):
        models.assert_greedy(tiny_llama, prompt, tokens)


def test_the_cache_can_be_freed_before_a_steps_drafts_are_settled(tiny_llama):
    """The last step leaves a recurrent state to roll back. Tunix's sync forbids transfers."""
    folder = Fixture("qwen3.5").hf
    options = {"max_tokens": 12, "detokenize": False}
    with drafting(folder, by_model(tiny_llama), skip_tokenizer_init=True) as llm:
        (tokens,) = tokens_of(generate(llm, PROMPTS[1:2], **options))
        core = core_of(llm)
        llm.enqueue({"prompt_token_ids": PROMPTS[1]}, SamplingParams(temperature=0, **options))
        for _ in range(3):
            llm.llm_engine.step()
        assert core.reset_prefix_cache(True)
        with jax.transfer_guard("disallow_explicit"):
            llm.collective_rpc("delete_kv_cache")
        assert tokens_of(llm.wait_for_completion(use_tqdm=False)) == [tokens]
    models.assert_greedy(folder, PROMPTS[1], tokens)


def drafts_by_context(folder, config, accelerator, monkeypatch, **arguments):
    """Returns the drafts that followed each sequence of accepted tokens, and vLLM's counts."""
    found = []
    propose = ModelDrafter.propose

    def proposing(self, step, wanted):
        proposal = propose(self, step, wanted)
        proposal.fetch()
        for id_, drafts in proposal.drafts.items():
            rejected = recall(self.executor.sampler.last_tokens, np.array(step.rewind(id_)))
            request = step.requests[id_]
            found.append((request, len(request.tokens) - int(rejected), drafts))
        return proposal

    options = {"max_tokens": 30, "ignore_eos": True, "detokenize": False, **FEW}
    params = [SamplingParams(seed=i, temperature=t, **options) for i, t in enumerate((0, 1, 2))]
    with monkeypatch.context() as patches:
        patches.setattr(ModelDrafter, "propose", proposing)
        with drafting(folder, config, accelerator, skip_tokenizer_init=True, **arguments) as llm:
            assert runner_of(llm).plan.attention_groups == (2 if arguments else 1)
            before = counts(llm)
            generate(llm, PROMPTS, params)
            counted = counts(llm) - before
    return {tuple(request.tokens[:n]): own for request, n, own in found if own}, counted.tolist()


@pytest.mark.parametrize("grouped", [False, True])
def test_a_drafter_that_starts_early_makes_the_same_drafts(grouped, tiny_llama, near, monkeypatch):
    """Wrong positions or random numbers would only be slow, so the drafts are compared."""
    sharding = {"enable_dp_attention": True, "data_parallelism": 2}
    arguments = {"additional_config": {"sharding": {"sharding_strategy": sharding}}}
    arguments = arguments if grouped else {}
    waiting, early = (
        drafts_by_context(tiny_llama, by_model(near), accelerator, monkeypatch, **arguments)
        for accelerator in (False, True)
    )
    assert early == waiting
    drafted, accepted = early[1]
    assert 0 < accepted < drafted


def test_a_warm_draft_model_on_a_mesh_compiles_nothing(compilations):
    folder = Fixture("llama3.1").hf
    arguments = {"enforce_eager": False, "max_logprobs": 0, "tensor_parallel_size": 2}
    with drafting(folder, by_model(folder), True, skip_tokenizer_init=True, **arguments) as llm:
        before = counts(llm)
        compilations.clear()
        generate(llm, PROMPTS, max_tokens=9, detokenize=False, temperature=1.0, seed=0)
        assert not compilations and (counts(llm) - before).all()
