"""Data-parallel attention: each group of devices holds only its own sequences' KV cache."""

import numpy as np
import pytest

from maxtext_vllm.errors import ConfigError
from tests.helpers import draft_heads, models
from tests.helpers.engines import core_of, engine, generate, runner_of, tokens_of
from tests.helpers.models import Fixture, slow_unless

# Each with its flags, its sharding strategy, the groups that it makes, and few pages for each.
CASES = {
    "deepseek3": ({"tensor_parallel_size": 4, "enable_expert_parallel": True}, {}, 4, 12),
    "gpt-oss": ({"tensor_parallel_size": 4}, {"data_parallelism": 2}, 4, 17),
    "qwen3-moe": ({"tensor_parallel_size": 2}, {"expert_parallelism": 4}, 4, 12),
    "gemma4-small": ({}, {"data_parallelism": 2}, 2, 36),
}


def grouped(folder, flags, strategy=None, on=True, **more):
    sharding = {"sharding_strategy": {"enable_dp_attention": on, **(strategy or {})}}
    additional = {"sharding": sharding}
    return engine(folder, skip_tokenizer_init=True, additional_config=additional, **flags, **more)


def prompts_sharing(length, count):
    rng = np.random.default_rng(0)
    shared = rng.integers(3, 256, length).tolist()
    return [shared + rng.integers(3, 256, own).tolist() for own in rng.integers(1, 30, count)]


@pytest.mark.parametrize(
    "name",
    [slow_unless(False, name, in_ci=name == "deepseek3") for name in CASES],
)
def test_prefix_hits_and_preemption_change_no_token(name, monkeypatch):
    flags, strategy, groups, pages = CASES[name]
    folder = Fixture(name).hf
    prompts = prompts_sharing(40, 12)
    limits = {"max_num_seqs": 12, "max_num_batched_tokens": 32, "num_gpu_blocks_override": pages}
    with grouped(folder, flags, strategy, **limits) as llm:
        assert runner_of(llm).plan.attention_groups == groups
        scheduler = core_of(llm).scheduler
        pool = scheduler.kv_cache_manager.block_pool
        generate(llm, prompts[:1], max_tokens=1)
        assert generate(llm, prompts[1:2], max_tokens=1)[0].num_cached_tokens == 32

        preempted = []
        preempt = scheduler._preempt_request
        monkeypatch.setattr(
            scheduler, "_preempt_request", lambda *a, **k: preempted.append(preempt(*a, **k))
        )
        results = tokens_of(generate(llm, prompts, max_tokens=50))
        assert preempted
        assert {page.block_id // pages for page in pool.blocks if page.block_hash} == set(
            range(groups)
        )
        assert pool.get_num_free_blocks() == pages * groups - 1
        assert llm.reset_prefix_cache()
    for prompt, tokens in zip(prompts, results, strict=True):
        models.assert_greedy(folder, prompt, tokens)


@pytest.mark.slow
def test_four_groups_hold_four_times_a_latent_models_tokens():
    held = {}
    for on in False, True:
        flags = {"tensor_parallel_size": 4, "kv_cache_memory_bytes": 1 << 20}
        with grouped(Fixture("deepseek3").hf, flags, on=on) as llm:
            shards = [pool.keys.addressable_shards[0] for pool in runner_of(llm).kv_cache.pools]
            assert sum(shard.data.nbytes for shard in shards) <= 1 << 20
            pool = core_of(llm).scheduler.kv_cache_manager.block_pool
            held[on] = pool.get_num_free_blocks()
            assert llm.llm_engine.vllm_config.cache_config.num_gpu_blocks == held[on] + 1
    assert held[True] >= 4 * held[False]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_mtp_layer_drafts_in_the_targets_groups(tmp_path):
    head = draft_heads.mtp("deepseek3", tmp_path / "m")
    prompts = prompts_sharing(20, 6)
    flags = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
    flags |= {"tensor_parallel_size": 4, "max_num_seqs": 8, "enable_return_routed_experts": True}
    with grouped(head.folder, flags, max_num_batched_tokens=64) as llm:
        results = tokens_of(generate(llm, prompts, max_tokens=12))
    for prompt, tokens in zip(prompts, results, strict=True):
        models.assert_greedy(head.target, prompt, tokens)


@pytest.mark.slow
def test_a_drafter_with_other_groups_is_refused():
    drafts = {"model": str(Fixture("llama3.1").hf), "num_speculative_tokens": 2}
    flags = {"tensor_parallel_size": 4, "speculative_config": drafts}
    with pytest.raises(ConfigError, match="in 4 groups"), grouped(Fixture("deepseek3").hf, flags):
        pass


def test_where_nothing_is_copied_the_log_says_so(log):
    with grouped(Fixture("llama3.1").hf, {"tensor_parallel_size": 2}) as llm:
        assert runner_of(llm).plan.attention_groups == 1
    assert "enable_dp_attention changes nothing here" in log.text
