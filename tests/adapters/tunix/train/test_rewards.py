"""Reward functions as they are written for TRL and verl, and those that are built in."""

import math
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from maxtext_vllm.adapters.tunix.train.data.prompts import Row
from maxtext_vllm.adapters.tunix.train.rewards.arguments import Completion
from maxtext_vllm.adapters.tunix.train.rewards.rewards import Rewards
from maxtext_vllm.adapters.tunix.train.rl.episodes import Episode
from maxtext_vllm.adapters.tunix.train.rl.evaluate import estimate
from maxtext_vllm.adapters.tunix.train.rl.scoring import Scorer
from maxtext_vllm.adapters.tunix.train.settings.rl import read_settings
from maxtext_vllm.errors import ConfigError

CODE = """
import asyncio, os, re, time
def text(completions): return [len(c) + len(re.findall("b", c)) for c in completions]
def trl(completions, **kwargs): return [len(c[0]["content"]) for c in completions]
def last(prompts, completions): return [len(p[-1]["content"]) for p in prompts]
def loops(completions): return [sum(len(m.get("content")) for m in c) for c in completions]
def careless(completions):
    try: return [len(c[-1]["content"]) for c in completions]
    except: return [0] * len(completions)
def sums(completions, task): return [1 if t == "sums" else None for t in task]
def logs(completion_ids, trainer_state, log_metric, log_extra, **kwargs):
    log_metric("step", trainer_state.global_step)
    log_extra("ids", completion_ids)
    return list(map(len, completion_ids))
LOOPS = set()
async def waits(completions):
    await asyncio.sleep(0)
    LOOPS.add(asyncio.get_running_loop())
    return [len(LOOPS)] * len(completions)
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": float(solution_str == ground_truth), "source": data_source}
def process(completions): return [os.getpid() for _ in completions]
def hangs(completions): time.sleep(600)
"""
CHAT = [{"role": "system", "content": "Hush"}, {"role": "user", "content": "Well?"}]


def row(**columns):
    return Row("<s>Hush Well?", 3, CHAT, CHAT, columns, "a", "row 1 of a")


@pytest.fixture
def rewards(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    (path := tmp_path / "reward.py").write_text(CODE)

    def rewards(names, *keys):
        own = [f"reward_functions_path={path}", f"reward_functions={names}"] if names else []
        return Rewards(*read_settings(["", *own, *keys]))

    return rewards


def scores(rewards, *texts, **columns):
    results = rewards([Completion(row(**columns), text) for text in texts], 0)
    return {name: result.scores for name, result in results.items()}


def test_each_function_gets_the_form_that_it_reads(rewards):
    found = scores(rewards("text,trl,last,loops,careless"), "abc", "ab")
    assert list(found.values()) == [[4, 3], [3, 2], [5, 5], [3, 2], [3, 2]]
    assert scores(rewards("text,careless"), "", "ab") == {"text": [0, 3], "careless": [0, 2]}
    with pytest.raises(ConfigError, match="must be integers"):
        scores(rewards("trl", "reward_inputs=text"), "abc")


def test_verls_function_and_an_async_one(rewards):
    both = rewards("compute_score,waits")
    for _ in range(2):
        found = scores(both, "7", "8", reward_model={"ground_truth": "7"})
        assert found == {"compute_score": [1, 0], "waits": [1, 1]}


def test_none_adds_nothing_and_what_is_logged_is_kept(rewards):
    episodes = [Episode(row(task=task), [1], [5, 6], text="a") for task in ("sums", "code")]
    scorer = Scorer(rewards("sums,logs", "reward_weights=3,0.5"))
    scorer.score(episodes, step=7)
    assert [each.reward for each in episodes] == [4, 1]
    figures = {"reward": 2.5, "rewards": {"sums": 1, "logs": 2}, "logged": {"step": 7}}
    assert scorer.figures(episodes) == figures
    assert episodes[1].listed["rewards"]["sums"] is None and episodes[1].listed["ids"] == [5, 6]


@pytest.mark.slow
def test_workers_give_the_same_in_other_processes_and_none_hangs_a_run(rewards):
    keys = "reward_num_workers=2", "reward_worker_timeout_seconds=60"
    found = scores(pooled := rewards("trl,process", *keys), "a", "ab", "abc", "abcd", "abcde")
    pooled.close()
    assert found["trl"] == [1, 2, 3, 4, 5] and os.getpid() not in found["process"]
    stuck = rewards("hangs", keys[0], "reward_worker_timeout_seconds=1")
    with pytest.raises(ConfigError, match="hangs gave no answer in 1 s"):
        scores(stuck, "a")
    stuck.close()


@pytest.mark.slow
def test_a_function_with_a_time_limit_works_off_the_main_thread(rewards, tmp_path):
    (tmp_path / "reward.py").write_text(
        "def equal(completions):\n"
        "    from math_verify import parse, verify\n"
        "    return [verify(parse('1/2'), parse(each)) for each in completions]"
    )
    found = ThreadPoolExecutor().submit(scores, own := rewards("equal"), "0.5", "2").result()
    own.close()
    assert found == {"equal": [1, 0]}


MATH = {
    "<reasoning>Half.</reasoning> <answer>1/2</answer>": (0.1, 1),
    "<answer> 0.5 </answer>": (0, 1),
    r"<answer>1</answer> No: <answer>So \boxed{\frac{2}{4}}.</answer>": (0, 1),
    r"\boxed{\dfrac{1}{2}}": (0, 1),
    "</reasoning><reasoning><answer>2</answer>": (0, 0),
    r"It is 1/2. \boxed{1/2": (0, 0),
}


@pytest.mark.parametrize("in_thread", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_maxtexts_math_rewards_need_no_file(in_thread, rewards):
    def score():
        return scores(rewards(None), *MATH, answer="Halve 1.\n#### 1/2")

    found = ThreadPoolExecutor().submit(score).result() if in_thread else score()
    pairs = zip(found["match_format_exactly"], found["check_numbers"], strict=True)
    assert list(pairs) == list(MATH.values())


@pytest.mark.parametrize(
    "draw",
    [
        lambda r: r.random((40, 1)) < 0.2,
        lambda r: r.normal(0.2, 1, (40, 1)) + r.normal(size=(40, 8)),
    ],
)
def test_the_interval_holds_the_mean_95_times_in_100(draw):
    rng = np.random.default_rng(0)
    found = [estimate(draw(rng).astype(float)) for _ in range(600)]
    assert 0.925 < np.mean([each["low"] < 0.2 < each["high"] for each in found]) < 0.975


def test_an_estimate_leaves_out_abstentions():
    assert estimate(np.array([[0.5], [math.nan]])) == {
        "mean": 0.5,
        "low": None,
        "high": None,
        "prompts": 1,
    }
    assert estimate(np.zeros((20, 1)))["high"] > 0.1
