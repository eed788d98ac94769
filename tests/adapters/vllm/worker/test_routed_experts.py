"""Each token's experts, against those that transformers' router chooses."""

import pytest

from tests.helpers import models
from tests.helpers.engines import core_of, engine, generate
from tests.helpers.experts import assert_experts
from tests.helpers.models import TOKENS, Fixture, slow_unless

RETURNS = {"skip_tokenizer_init": True, "enable_return_routed_experts": True}


CASES = {
    "deepseek3": {},
    "gpt-oss": {"async_scheduling": False},
    "qwen3-moe": {
        "tensor_parallel_size": 2,
        "enable_expert_parallel": True,
        "additional_config": {"sharding": {"sharding_strategy": {"data_parallelism": 2}}},
    },
}


@pytest.mark.parametrize("family", [slow_unless(f == "deepseek3", f) for f in CASES])
def test_every_token_has_its_row_on_prefix_hits_too(family):
    folder = Fixture(family).hf
    prompts = [TOKENS[0, :40], TOKENS[1, :21], TOKENS[0, :1]]
    with engine(folder, **RETURNS, **CASES[family]) as llm:
        for result in generate(llm, prompts, max_tokens=5):
            assert_experts(folder, result)
        (hit,) = generate(llm, [TOKENS[0, :45]], max_tokens=3)
        (late,) = generate(llm, prompts[:1], max_tokens=3, routed_experts_prompt_start=30)
    assert hit.num_cached_tokens == 32
    assert_experts(folder, hit)
    assert_experts(folder, late, start=30)


@pytest.mark.slow
def test_with_windows_in_every_layer_and_preemption(tmp_path):
    folder = models.copy_of("mixtral", tmp_path / "model", sliding_window=8)
    prompts = [TOKENS[0, :30], TOKENS[1, :30], TOKENS[0, :35]]
    with engine(folder, **RETURNS, max_model_len=64, num_gpu_blocks_override=7) as llm:
        scheduler = core_of(llm).scheduler
        preempt = scheduler._preempt_request
        preempted = []
        scheduler._preempt_request = lambda *a, **k: preempted.append(preempt(*a, **k))
        results = generate(llm, prompts, max_tokens=25)
    assert preempted
    for result in results:
        assert_experts(folder, result)


def test_a_dense_model_is_refused():
    with pytest.raises(ValueError, match="no experts"), engine(Fixture("llama3.1").hf, **RETURNS):
        pass
