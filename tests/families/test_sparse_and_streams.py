"""The families with an indexer, compressed attention, several streams or Kimi's delta attention.

Prompts are six times as long as the indexers' choice.
"""

import functools
import json

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax._src import compiler
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from maxtext_vllm.backends.gpu.backend import GpuBackend
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families import read_config
from maxtext_vllm.model.layers import ngrams
from maxtext_vllm.runtime.batching import SequenceChunk
from maxtext_vllm.runtime.kv_cache import cache_layout
from maxtext_vllm.sharding import serving_mesh
from tests.helpers import drafts, loras, models
from tests.helpers.engines import core_of, engine, generate, runner_of, tokens_of
from tests.helpers.family_rows import ROWS
from tests.helpers.maxengines import Driver
from tests.helpers.models import TOKENS, assert_close
from tests.helpers.runners import all_logits, gpu, in_two_chunks, runner_for, serving_on
from tests.helpers.served_logits import RAW, as_array, served_logits
from tests.helpers.sparse_models import (
    FIELDS,
    GLM,
    GLM_FLASH,
    HY,
    KIMI,
    QWEN,
    V4,
    V32,
    families,
    run,
    with_fields,
)

EVERY_KEY = {"index_topk": 48, "indexer_budget": 48}


@families(GLM, in_ci=[GLM, V4, QWEN], among=[name for name in FIELDS if name != KIMI])
def test_attention_to_every_key_would_fail(folder, tmp_path):
    dense = with_fields(folder, tmp_path / "dense", **EVERY_KEY)
    logits = in_two_chunks(runner_for(dense))
    assert_close(logits, models.reference_logits(dense))
    assert np.abs(logits - models.reference_logits(folder)).max() > 1e-2


@families()
def test_vllm_in_chunks_while_decoding_after_a_prefix_hit_and_preempted(folder):
    with engine(folder, enable_prefix_caching=True, block_size=16, **RAW) as llm:
        assert_close(served_logits(llm), models.reference_logits(folder))
        generate(llm, [TOKENS.ravel()[:80]], max_tokens=1)
        (result,) = generate(llm, [TOKENS.ravel()[:71]], max_tokens=14, logprobs=-1)
        assert result.num_cached_tokens == 64
        expected = models.reference_rows(folder, TOKENS.ravel()[:71], result.outputs[0].token_ids)
        assert_close(as_array(result.outputs[0].logprobs), expected)

        (samples,) = generate(llm, [TOKENS[1, :23]], n=3, temperature=1, max_tokens=9, logprobs=-1)
        for output in samples.outputs:
            expected = models.reference_rows(folder, TOKENS[1, :23], output.token_ids)
            assert_close(as_array(output.logprobs), expected)
        assert_preemption_changes_no_token(llm, folder)


def assert_preemption_changes_no_token(llm, folder):
    prompts = [*TOKENS[:, :20], *TOKENS[:, 20:]]
    scheduler, preempted = core_of(llm).scheduler, []
    schedule = scheduler.schedule

    def preempting_once(*arguments, **options):
        if not preempted and any(each.num_output_tokens > 15 for each in scheduler.running):
            preempted.append(scheduler.reset_prefix_cache(reset_running_requests=True))
        return schedule(*arguments, **options)

    scheduler.schedule = preempting_once
    results = tokens_of(generate(llm, prompts, max_tokens=30))
    assert preempted == [True]
    for prompt, tokens in zip(prompts, results, strict=True):
        models.assert_greedy(folder, prompt, tokens)


@pytest.mark.slow
def test_compressed_entries_outlive_the_window_in_longer_pages(folder_of, monkeypatch):
    monkeypatch.setattr(cache_layout, "_LITTLE_MEMORY", 0)
    folder = folder_of(V4)
    prompt = np.random.default_rng(0).integers(0, 256, 230)
    with engine(folder, block_size=16, max_model_len=256, **RAW) as llm:
        recent, entries = runner_of(llm).kv_cache.layout.groups
        assert (recent.spec, entries.spec.kind) == (("window", 12), "full")
        assert entries.page_size > recent.page_size
        results = [generate(llm, [prompt], max_tokens=20, logprobs=-1)[0] for _ in range(2)]
    assert results[1].num_cached_tokens >= entries.page_size
    for (output,) in (result.outputs for result in results):
        expected = models.reference_rows(folder, prompt, output.token_ids)
        assert_close(as_array(output.logprobs), expected)


@families(in_ci=[QWEN])
def test_rejected_drafts_leave_no_trace(folder):
    prompts = np.tile(TOKENS[:, :9], 4)[:, :33] % 5
    config = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 1}
    with drafts.drafting(folder, config, skip_tokenizer_init=True) as llm:
        results = tokens_of(generate(llm, prompts, max_tokens=60))
        drafted, accepted = drafts.counts(llm)
    assert drafted - 10 > accepted > 0
    for prompt, tokens in zip(prompts, results, strict=True):
        models.assert_greedy(folder, prompt, tokens)


@families(in_ci=[V4])
def test_a_draft_model_changes_no_token(folder):
    drafter = models.Fixture("llama3.1").hf
    with drafts.drafting(folder, drafts.by_model(drafter), skip_tokenizer_init=True) as llm:
        results = tokens_of(generate(llm, TOKENS[:, :33], max_tokens=30))
        drafted, accepted = drafts.counts(llm)
    assert drafted > accepted + 100
    for prompt, tokens in zip(TOKENS[:, :33], results, strict=True):
        models.assert_greedy(folder, prompt, tokens)


@families(in_ci=[V4, GLM_FLASH])
def test_sharding_changes_nothing(name, folder):
    sizes = {"data": 2, "tensor": 2} if name in (GLM, QWEN) else {"expert": 2, "tensor": 2}
    runner = runner_for(folder, mesh=serving_mesh(jax.devices(), **sizes))
    assert_close(in_two_chunks(runner), models.reference_logits(folder))


@families(in_ci=[V4], among=[GLM, HY, V4])
def test_data_parallel_attention(folder):
    strategy = {"enable_dp_attention": True, "data_parallelism": 2}
    additional = {"sharding": {"sharding_strategy": strategy}}
    with engine(folder, tensor_parallel_size=2, additional_config=additional, **RAW) as llm:
        assert runner_of(llm).plan.attention_groups == 4
        assert_close(served_logits(llm), models.reference_logits(folder))
        assert_preemption_changes_no_token(llm, folder)


@families(in_ci=[V4, GLM_FLASH])
def test_the_gpus_kernels(folder):
    with serving_on(GpuBackend(gpu=gpu(), kernels="triton", gives_way=False)):
        assert_close(in_two_chunks(runner_for(folder)), models.reference_logits(folder))


@families(in_ci=[V4])
def test_bfloat16_and_int8_stay_near(folder):
    """A near-tie among keys or experts may fall the other way, so this goes by the median."""
    logits = in_two_chunks(runner_for(folder, dtype="bfloat16", quantization="int8"))
    expected = models.reference_logits(folder)
    assert np.median(np.abs(logits - expected)) < 0.1 * expected.std()


@families(in_ci=[GLM, V4])
def test_a_step_copies_no_pool(folder, monkeypatch):
    runner, temporaries, compile_ = runner_for(folder), [], compiler.compile_or_get_cached

    def measuring(*arguments, **options):
        program = compile_(*arguments, **options)
        temporaries.append(program.get_compiled_memory_stats().temp_size_in_bytes)
        return program

    runner.kv_cache.allocate(4099)
    monkeypatch.setattr(compiler, "compile_or_get_cached", measuring)
    in_two_chunks(runner)
    all_logits(runner, [SequenceChunk([3], 48, [5, 1, 3, 6])])
    pool = min(pool.keys.nbytes for pool in runner.kv_cache.pools)
    assert 0 < max(temporaries) < pool / 2


@families(in_ci=[QWEN])
def test_maxengine(folder):
    driver = Driver(folder)
    models.assert_greedy(folder, TOKENS[0, :30], driver.complete(driver.prefill(TOKENS[0, :30]), 9))


@families(in_ci=[V4])
def test_verify_agrees(folder):
    run("verify", folder, "--length", 48)


@families(in_ci=[V32], among=[V32, V4])
def test_a_peft_adapter_is_served_beside_its_base(name, folder, tmp_path):
    targets = ["q_a_proj", "q_b_proj", "o_b_proj" if name == V4 else "o_proj"]
    made = loras.peft_adapter(folder, tmp_path, target_modules=targets)
    with engine(folder, enable_lora=True, **RAW) as llm:
        assert_close(served_logits(llm), models.reference_logits(folder))
        llm.generate = functools.partial(
            llm.generate, lora_request=LoRARequest("a", 1, str(made.adapter))
        )
        assert_close(served_logits(llm), loras.peft_logits(folder, made.adapter))


@families(among=[V32, V4], in_ci=[V4])
def test_a_chat_has_deepseeks_format_though_there_is_no_template(folder, tmp_path):
    folder = with_fields(folder, tmp_path / "model")
    models.write_tokenizer(folder)
    values = json.loads((folder / "tokenizer_config.json").read_text()) | {"chat_template": None}
    (folder / "tokenizer_config.json").write_text(json.dumps(values))
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    with engine(folder, max_model_len=256) as llm:
        (result,) = llm.chat([{"role": "user", "content": "w5"}], SamplingParams(temperature=0))
    assert "User" in result.prompt and "Assistant" in result.prompt
    models.assert_greedy(folder, result.prompt_token_ids, result.outputs[0].token_ids)


@given(st.lists(st.integers(0, 248_319), min_size=3, max_size=3))
def test_ngram_hashes_have_64_bits(ids):
    config = published_ngrams()
    first, second, third = (token * m for token, m in zip(ids, config.multipliers, strict=True))
    hashes = np.repeat([first ^ second, first ^ second ^ third], 8)
    sizes = np.array(config.table_sizes)
    found = hashed(config, list(np.array(ids, np.int32)))
    np.testing.assert_array_equal(found, hashes % sizes + sizes.cumsum() - sizes)


hashed = jax.jit(ngrams.table_rows, static_argnums=0)


@functools.cache
def published_ngrams():
    fields = {
        "heads_per_ngram": 8,
        "ngram_vocab_size_base": 20_000_000,
        "vocab_size": 248_320,
        "head_dim": 16,
    }
    return read_config({"model_type": QWEN, **ROWS[QWEN], **fields}).layers[1].ngrams


def test_an_8_bit_cache_is_refused(folder_of):
    with pytest.raises(ConfigError, match="Drop --kv-cache-dtype"):
        runner_for(folder_of(V32), quantize_kvcache=True)


@families(among=[V4, QWEN], in_ci=[V4])
def test_prompt_embeddings_are_refused_where_layers_read_token_ids(folder):
    with (
        pytest.raises(ConfigError, match="token's id"),
        engine(folder, enable_prompt_embeds=True, **RAW),
    ):
        pass
