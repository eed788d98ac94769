"""Thinking budgets. `w10` starts the reasoning, `w11` ends it, and `w12 w13 w11` is forced."""

import pytest
from vllm import SamplingParams
from vllm.config import ReasoningConfig

from tests.helpers import models
from tests.helpers.engines import engine, generate, tokens_of

ENDING = [12, 13, 11]


@pytest.fixture(scope="module")
def llm(tiny_llama):
    reasoning = ReasoningConfig(reasoning_start_str="w10", reasoning_end_str="w12 w13 w11")
    with engine(tiny_llama, reasoning_config=reasoning) as llm:
        yield llm


def one(llm, prompt, **options):
    return tokens_of(generate(llm, [prompt], max_tokens=12, **options))[0]


@pytest.mark.parametrize("budget", [0, 1, 5])
@pytest.mark.parametrize("in_prompt", [[], [7, 8]])
def test_the_ending_is_forced_at_the_budget_and_the_model_goes_on(
    llm, tiny_llama, budget, in_prompt
):
    prompt = [5, 10, *in_prompt]
    tokens = one(llm, prompt, thinking_token_budget=budget)
    free = max(budget - len(in_prompt), 0)
    assert tokens[: free + 3] == one(llm, prompt)[:free] + ENDING
    models.assert_greedy(tiny_llama, prompt + tokens[: free + 3], tokens[free + 3 :])


@pytest.mark.parametrize("prompt", [[5, 6], [10, 7, *ENDING, 5]])
def test_a_model_that_is_not_reasoning_is_left_alone(llm, prompt):
    assert one(llm, prompt, thinking_token_budget=0) == one(llm, prompt)


def test_each_block_has_the_budget_whatever_else_is_asked(llm):
    tokens = one(llm, [5], thinking_token_budget=2, allowed_token_ids=[10])
    assert tokens == [10, 10, 10, *ENDING] * 2


@pytest.mark.parametrize("steps", range(1, 9))
def test_a_preemption_at_any_step_changes_nothing(llm, steps):
    options = {"temperature": 0, "ignore_eos": True, "max_tokens": 12, "thinking_token_budget": 3}
    llm.enqueue({"prompt_token_ids": [5, 10]}, SamplingParams(**options))
    for _ in range(steps):
        llm.llm_engine.step()
    llm.reset_prefix_cache(reset_running_requests=True)
    (tokens,) = tokens_of(llm.wait_for_completion(use_tqdm=False))
    assert tokens == one(llm, [5, 10], thinking_token_budget=3)
