"""Layers that keep a window, a chunk or a state, under vLLM's scheduler."""

import numpy as np
import pytest

from tests.helpers import models
from tests.helpers.engines import core_of, engine, generate, runner_of, tokens_of
from tests.helpers.models import Fixture, slow_unless

PLAIN = {"skip_tokenizer_init": True, "max_model_len": 256}


def prompts_sharing(length):
    rng = np.random.default_rng(0)
    shared = rng.integers(3, 256, length).tolist()
    return [shared + rng.integers(3, 256, own).tolist() for own in (5, 17, 30, 1)]


def count_preemptions(llm, monkeypatch):
    scheduler = core_of(llm).scheduler
    preempt = scheduler._preempt_request
    calls = []

    def counted(*arguments, **options):
        calls.append(arguments)
        return preempt(*arguments, **options)

    monkeypatch.setattr(scheduler, "_preempt_request", counted)
    return calls


@pytest.mark.parametrize(
    "case",
    [
        slow_unless(True, ("qwen3.5", 24, {})),
        slow_unless(False, ("qwen3.5", 256, {})),
        slow_unless(False, ("gemma4-small", 24, {})),
        slow_unless(False, ("gemma4-small", 256, {}), in_ci=False),
        slow_unless(False, ("llama4", 24, {"attention_chunk_size": 20})),
        slow_unless(False, ("llama4", 256, {"attention_chunk_size": 20}), in_ci=False),
        slow_unless(False, ("llama4", 24, {"attention_chunk_size": 32}), in_ci=False),
    ],
)
def test_prefix_hits_and_preemption_change_no_token(case, tmp_path, monkeypatch):
    name, budget, changes = case
    folder = models.copy_of(name, tmp_path / "model", **changes)
    prompts = prompts_sharing(130)
    with engine(folder, enable_prefix_caching=False, **PLAIN) as llm:
        expected = tokens_of(generate(llm, prompts, max_tokens=90))
        pages = runner_of(llm).kv_cache.layout.pages_held(256, budget)
    models.assert_greedy(folder, prompts[0], expected[0])

    tight = {"num_gpu_blocks_override": pages + 7, "max_num_batched_tokens": budget}
    with engine(folder, **PLAIN, **tight) as llm:
        preemptions = count_preemptions(llm, monkeypatch)
        generate(llm, prompts[:1], max_tokens=1)
        (second,) = generate(llm, prompts[1:2], max_tokens=1)
        assert second.num_cached_tokens >= 64
        copies = 2 if budget == 256 else 1  # Larger steps need a larger pool.
        assert tokens_of(generate(llm, prompts * copies, max_tokens=90)) == expected * copies
        assert preemptions


def test_a_state_does_not_outlive_its_request():
    folder = Fixture("qwen3-next").hf
    first, *others = np.random.default_rng(0).integers(3, 256, (6, 20)).tolist()
    with engine(folder, max_num_seqs=1, **PLAIN) as llm:
        generate(llm, others, max_tokens=3)
        (tokens,) = tokens_of(generate(llm, [first[:1]], max_tokens=8))
    models.assert_greedy(folder, first[:1], tokens)


def test_a_flag_for_a_recurrent_state_is_refused():
    refusal = pytest.raises(ValueError, match="--mamba-ssm-cache-dtype")
    with refusal, engine(Fixture("qwen3.5").hf, mamba_ssm_cache_dtype="float16", **PLAIN):
        pass


def test_gemma_3s_windows_make_room_for_four_times_the_sequences(tmp_path):
    """The layers of Gemma 3 27B, narrower, and 32k tokens in each sequence."""
    sizes = {"num_hidden_layers": 62, "sliding_window": 1024, "max_position_embeddings": 2**17}
    folder = models.random_model(tmp_path, "gemma3_text", **sizes)
    length = 2**15
    arguments = {"max_model_len": length + 16, "max_num_batched_tokens": 512}
    with engine(folder, skip_tokenizer_init=True, **arguments) as llm:
        from vllm import SamplingParams
        from vllm.v1.request import Request

        manager = core_of(llm).scheduler.kv_cache_manager
        free = manager.block_pool.get_num_free_blocks()
        request = Request("long", [5] * length, SamplingParams(), None)
        for count in [512] * 63 + [511, 1]:
            assert manager.allocate_slots(request, count, delay_cache_blocks=True) is not None
            request.num_computed_tokens += count
        pages = free - manager.block_pool.get_num_free_blocks()
        held = pages * runner_of(llm).kv_cache.page_bytes
    every_token = length * 62 * 2 * 2 * 16 * 4  # Layers, keys and values, heads, width, bytes.
    assert 4 * held <= every_token
