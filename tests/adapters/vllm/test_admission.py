"""No request waits for ever, whether for pages, for an adapter's slot or for its grammar."""

import threading
import time

import pytest
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import StructuredOutputsParams

from maxtext_vllm.adapters.vllm.structured_output.checked_grammar import CheckedGrammar
from maxtext_vllm.adapters.vllm.structured_output.manager import GrammarManager
from tests.helpers import loras, models
from tests.helpers.engines import core_of, engine, generate, tokens_of

PROMPT = {"prompt_token_ids": [5, 6]}
W7 = StructuredOutputsParams(regex="(w7){40}")


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with engine(tiny_llama, enable_lora=True) as llm:
        yield llm


@pytest.fixture(scope="module")
def adapters(tiny_llama, tmp_path_factory):
    made = (loras.peft_adapter(tiny_llama, tmp_path_factory.mktemp("lora"), n) for n in (1, 2))
    return [LoRARequest(str(n), n, str(each.adapter)) for n, each in enumerate(made, 1)]


def add(llm, name, adapter=None, **options):
    params = SamplingParams(**options or {"max_tokens": 8, "ignore_eos": True})
    llm.llm_engine.add_request(name, PROMPT, params, lora_request=adapter)


def ended_within(llm, steps):
    results = (result for _ in range(steps) for result in llm.llm_engine.step())
    return {each.request_id: each.outputs[0].finish_reason for each in results if each.finished}


def test_a_second_adapter_waits_while_a_slow_grammar_sits_out(llm, adapters, monkeypatch):
    monkeypatch.setattr(CheckedGrammar, "is_slow", True)
    monkeypatch.setattr(CheckedGrammar, "take_seconds", lambda self: 60.0)
    monkeypatch.setattr(core_of(llm).scheduler, "_resume_at", 0.0)
    add(llm, "grammar", adapters[0], max_tokens=50, structured_outputs=W7)
    while not llm.llm_engine.step():
        pass
    add(llm, "base")
    add(llm, "second", adapters[1])
    ended = ended_within(llm, 150)
    assert list(ended.items()) == [("base", "length"), ("grammar", "stop"), ("second", "length")]


def test_a_busy_adapter_does_not_keep_the_slot_for_ever(llm, adapters, monkeypatch):
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now)
    add(llm, "first", adapters[0])
    add(llm, "second", adapters[1])
    ended = {}
    for second in range(20):
        now += 1
        add(llm, f"later {second}", adapters[0])
        ended |= ended_within(llm, 4)
    assert list(ended).index("later 5") < list(ended).index("second")
    assert len(ended | ended_within(llm, 100)) == 22


def test_an_engine_with_nothing_but_a_grammar_to_wait_for_sleeps(llm, monkeypatch):
    compiled = threading.Event()
    create = GrammarManager._create_grammar
    monkeypatch.setattr(
        GrammarManager, "_create_grammar", lambda *given: compiled.wait(60) and create(*given)
    )
    naps = []
    add(llm, "grammar", max_tokens=2, structured_outputs=W7)
    with monkeypatch.context() as patches:
        patches.setattr(time, "sleep", naps.append)
        assert not ended_within(llm, 5)
    compiled.set()
    while llm.llm_engine.has_unfinished_requests():
        llm.llm_engine.step()
    assert len(naps) == 5


@pytest.mark.parametrize(("length", "count"), [(60, 1), (20, 40)], ids=["prompt", "answer"])
def test_a_sequence_that_can_never_fit_is_refused_and_the_next_is_served(llm, length, count):
    """The pool is made smaller than vLLM's check at start-up would allow."""
    pool = core_of(llm).scheduler.kv_cache_manager.block_pool
    taken = pool.get_new_blocks(pool.get_num_free_blocks() - 2)
    params = [SamplingParams(max_tokens=n, ignore_eos=True) for n in (count, 3)]
    for name, size, each in zip("ab", (length, 2), params, strict=True):
        llm.llm_engine.add_request(name, {"prompt_token_ids": [9] * size}, each)
    results = [result for _ in range(200) for result in llm.llm_engine.step() if result.finished]
    pool.free_blocks(taken)
    outputs = {result.request_id: result.outputs[0] for result in results}
    assert (outputs["a"].finish_reason, outputs["b"].finish_reason) == ("error", "length")
    assert "--kv-cache-memory-bytes" in outputs["a"].stop_reason


def test_a_recurrent_model_with_no_prefix_cache_serves_the_length_that_it_states():
    folder = models.Fixture("qwen3.5").hf
    options = {"skip_tokenizer_init": True, "enable_prefix_caching": False, "max_num_seqs": 1}
    with engine(folder, **options, max_model_len=256) as llm:
        prompt = (models.TOKENS[0].tolist() * 10)[:254]
        (tokens,) = tokens_of(generate(llm, [prompt], max_tokens=2))
    assert len(tokens) == 2
    models.assert_greedy(folder, prompt, tokens)
