"""KV offload. The pool is small, so a conversation's pages have left it before its next turn."""

import contextlib

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from maxtext_vllm.runtime.kv_cache import offloaded_pages
from maxtext_vllm.runtime.kv_cache.pools import KVCache
from tests.helpers import loras, models
from tests.helpers.drafts import counts
from tests.helpers.engines import core_of, engine, generate, tokens_of
from tests.helpers.models import Fixture, assert_close, slow_unless
from tests.helpers.served_logits import RAW, as_array
from tests.helpers.transfers import PROMPTS, assert_every_page_is_free, model_named

SMALL_POOL = {"kv_offloading_size": 0.01, "max_model_len": 128, "block_size": 16, **RAW}
INT8 = {"additional_config": {"maxtext_config": {"quantize_kvcache": True}}}


@contextlib.contextmanager
def offloading(folder, **flags):
    with engine(folder, **SMALL_POOL | flags) as llm:
        yield llm
        assert_every_page_is_free(llm)


@pytest.fixture(params=["as on a CPU", "as on an accelerator"])
def way(request, monkeypatch):
    monkeypatch.setattr(offloaded_pages, "_COPIES_IN_A_CALL", 3)
    if request.param == "as on an accelerator":
        monkeypatch.setattr(offloaded_pages, "InPools", offloaded_pages.InArrays)


def evict(llm):
    """Empties the devices' prefix cache, and spoils their pages."""
    core = core_of(llm)
    assert_every_page_is_free(llm)
    assert core.scheduler.kv_cache_manager.reset_prefix_cache()
    for runner in core.model_executor.driver_worker.worker._runners:
        runner.kv_cache.pools = jax.tree.map(lambda pool: pool * 0 + 3, runner.kv_cache.pools)


def answers(llm, prompts=PROMPTS, **options):
    results = generate(llm, prompts, max_tokens=6, logprobs=-1, **options)
    rows = np.stack([as_array(result.outputs[0].logprobs) for result in results])
    return rows, [result.num_cached_tokens for result in results], results


@pytest.mark.parametrize(
    "case",
    [
        ("llama3.1", {}),
        slow_unless(False, ("llama3.1", {"async_scheduling": False, **INT8})),
        slow_unless(False, ("gemma3", {"tensor_parallel_size": 2})),
        slow_unless(False, ("mistral", {})),
        slow_unless(False, ("deepseek3", {})),
        slow_unless(False, ("hybrid", {})),
        slow_unless(False, ("deepseek_v4", {}), in_ci=False),
        slow_unless(False, ("qwen4_exp_text", {}), in_ci=False),
        slow_unless(False, ("hybrid", {"tensor_parallel_size": 2})),
    ],
)
def test_pages_come_back_from_the_host(case, tmp_path, way):
    name, flags = case
    folder = model_named(name, tmp_path)
    with offloading(folder, **flags) as llm:
        first, cached, _ = answers(llm)
        assert not any(cached)
        evict(llm)
        second, cached, _ = answers(llm)
    assert min(cached) >= 64
    assert_close(second, first)


@pytest.mark.slow
def test_batches_of_pages_and_a_drafters_too(monkeypatch, way):
    monkeypatch.setattr(KVCache, "pages_in_a_call", 3)
    folder = Fixture("llama3.1").hf
    drafts = {"model": str(folder), "num_speculative_tokens": 2}
    with offloading(folder, speculative_config=drafts, disable_log_stats=False) as llm:
        first = tokens_of(generate(llm, PROMPTS, max_tokens=9))
        evict(llm)
        results = generate(llm, PROMPTS, max_tokens=9)
        drafted, accepted = counts(llm)
    assert tokens_of(results) == first and min(r.num_cached_tokens for r in results) >= 48
    assert accepted == drafted > 0


@pytest.mark.slow
def test_conversations_that_outgrow_both_pools_with_aborts(way):
    folder, random = Fixture("llama3.1").hf, np.random.default_rng(0)
    conversations = [random.integers(0, 256, 40).tolist() for _ in range(8)]
    flags = {"num_gpu_blocks_override": 12}
    with offloading(folder, **flags) as llm:
        host = core_of(llm).scheduler.connector.scheduler_manager.cpu_block_pool
        host.get_new_blocks(host.get_num_free_blocks() - 24)
        hits = 0
        for turn in range(5):
            params = SamplingParams(max_tokens=3)
            for index, tokens in enumerate(conversations[:3]):
                llm.llm_engine.add_request(f"gone{index}", {"prompt_token_ids": tokens}, params)
            for _ in range(turn):
                llm.llm_engine.step()
            llm.llm_engine.abort_request([f"gone{index}" for index in range(3)])
            results = generate(llm, conversations, max_tokens=10)
            hits += sum(result.num_cached_tokens for result in results)
            for tokens, answer in zip(conversations, tokens_of(results), strict=True):
                models.assert_greedy(folder, tokens, answer)
                tokens += answer
    assert hits > 5 * 12 * 16 / 2


@pytest.mark.parametrize("steps", [slow_unless(n == 1, n) for n in (0, 1, 2, 3)])
def test_new_weights_reach_no_old_page_even_while_it_loads(steps, tmp_path):
    folder = models.random_model(tmp_path / "old", "llama")
    other = models.random_model(tmp_path / "new", "llama")
    tensors = load_file(other / "model.safetensors")
    save_file({name: 1.1 * x for name, x in tensors.items()}, other / "model.safetensors")
    with offloading(folder) as llm:
        answers(llm)
        evict(llm)
        params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
        llm.llm_engine.add_request("loading", {"prompt_token_ids": PROMPTS[0]}, params)
        for _ in range(steps):
            llm.llm_engine.step()
        (folder / "model.safetensors").unlink()
        save_file(load_file(other / "model.safetensors"), folder / "model.safetensors")
        llm.collective_rpc("reload_weights")
        while llm.llm_engine.has_unfinished_requests():
            llm.llm_engine.step()
        evict(llm)
        rows, _, results = answers(llm)
    for prompt, found, result in zip(PROMPTS, rows, results, strict=True):
        assert_close(found, models.reference_rows(other, prompt, result.outputs[0].token_ids))


@pytest.mark.slow
def test_a_changed_adapter_reaches_no_old_page(tmp_path):
    folder = Fixture("llama3.1").hf
    made = [loras.peft_adapter(folder, tmp_path / str(n), seed=n).adapter for n in (0, 1)]
    params = SamplingParams(max_tokens=1)
    with offloading(folder, enable_lora=True) as llm:
        cached = []
        for path in *made, made[0]:
            request = LoRARequest("a", 1, str(path))
            (result,) = llm.generate({"prompt_token_ids": PROMPTS[0]}, params, lora_request=request)
            cached.append(result.num_cached_tokens)
            evict(llm)
    assert cached == [0, 0, 64]


@pytest.mark.slow
def test_a_failed_requests_pages_leave_the_host(tmp_path):
    folder = models.random_model(tmp_path, "llama")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][PROMPTS[0][20]] = np.nan
    save_file(tensors, folder / "model.safetensors")
    with offloading(folder) as llm:
        assert "not finite" in generate(llm, PROMPTS[:1])[0].outputs[0].stop_reason
        evict(llm)
        manager = core_of(llm).scheduler.connector.scheduler_manager
        assert not len(manager.cpu_block_pool.cached_block_hash_to_block)


@pytest.mark.slow
def test_sleep_drops_the_hosts_pages_too():
    with offloading(Fixture("llama3.1").hf, enable_sleep_mode=True) as llm:
        first = answers(llm)[0]
        llm.sleep()
        llm.wake_up()
        second, cached, _ = answers(llm)
    assert_close(second, first)
    assert not any(cached)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"enable_prefix_caching": False}, "--no-enable-prefix-caching"),
        ({"kv_offloading_backend": "lmcache"}, "lmcache"),
        ({"kv_offloading_size": 1e9}, "in GiB"),
        ({"kv_offloading_size": 1e-9}, "holds no page"),
        ({"enable_return_routed_experts": True}, "routed-experts"),
    ],
)
def test_what_cannot_be_honoured_is_refused(flags, named):
    with pytest.raises(Exception, match=named), offloading(Fixture("mixtral").hf, **flags):
        pass
