"""The families with an indexer, compressed attention, several streams or Kimi's delta attention.

Prompts are six times as long as the indexers' choice.
"""

import functools
import json
import shutil

import jax
import numpy as np
import pytest
import torch
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax._src import compiler
from safetensors.torch import load_file, save_file
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from maxtext_vllm import MaxTextRollout, load_model
from maxtext_vllm.adapters.cli.main import main
from maxtext_vllm.backends.gpu.backend import GpuBackend
from maxtext_vllm.errors import ConfigError, WeightsError
from maxtext_vllm.families import read_config
from maxtext_vllm.model.layers import ngrams
from maxtext_vllm.runtime.batching import SequenceChunk
from maxtext_vllm.runtime.kv_cache import cache_layout
from maxtext_vllm.sharding import serving_mesh
from tests.helpers import drafts, loras, models, packed, rl
from tests.helpers.engines import core_of, engine, generate, runner_of, tokens_of
from tests.helpers.family_rows import ROWS
from tests.helpers.maxengines import Driver
from tests.helpers.models import TOKENS, assert_close, slow_unless
from tests.helpers.runners import all_logits, gpu, in_two_chunks, runner_for, serving_on
from tests.helpers.served_logits import RAW, as_array, served_logits

V32, GLM, HY, V4 = "deepseek_v32", "glm_moe_dsa", "hy_v4", "deepseek_v4"
KIMI, GLM_FLASH, QWEN = "kimi_linear", "glm5_next_text", "qwen4_exp_text"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
KINDS = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
FIELDS = {
    V32: {
        "first_k_dense_replace": 1,
        "max_position_embeddings": 256,
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "rope_theta": 1e3},
    },
    GLM: {"first_k_dense_replace": 1, "index_topk_pattern": "FSFS", "num_hidden_layers": 4},
    HY: {"eos_token_id": 2, "num_hidden_layers": 3},
    V4: {
        "layer_types": KINDS,
        "max_position_embeddings": 256,
        "num_hash_layers": 1,
        "num_hidden_layers": 3,
        "rope_scaling": YARN,
    },
    KIMI: {
        "eos_token_id": 2,
        "linear_attn_config": {"full_attn_layers": [2], "kda_layers": [1, 3]},
        "num_hidden_layers": 3,
    },
    GLM_FLASH: {
        "indexer_types": ["full", "full", "shared"],
        "layer_types": ["linear_attention", "full_attention", "full_attention"],
        "mlp_layer_types": ["dense", "sparse", "sparse"],
        "num_hidden_layers": 3,
    },
    # It occurs within `TOKENS`.
    QWEN: {
        "eos_token_id": int(TOKENS[0, 20]),
        "full_attention_interval": 3,
        "num_hidden_layers": 3,
    },
}
EVERY_KEY = {"index_topk": 48, "indexer_budget": 48}


def families(*quick, in_ci=FIELDS, among=FIELDS):
    names = [slow_unless(name in quick, name, name in in_ci) for name in among]
    return pytest.mark.parametrize("name", names)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def write(name):
        return models.random_model(tmp_path_factory.mktemp(name), name, **ROWS[name] | FIELDS[name])

    return write


@pytest.fixture
def folder(name, folder_of):
    return folder_of(name)


def run(*arguments):
    assert main(list(map(str, arguments))) == 0


def with_fields(source, folder, **fields):
    shutil.copytree(source, folder)
    values = json.loads((folder / "config.json").read_text())
    values.get("text_config", values).update(fields)
    (folder / "config.json").write_text(json.dumps(values))
    return folder


@families(V4, QWEN)
def test_both_formats_and_the_export_give_transformers_logits(name, folder, tmp_path):
    expected = models.reference_logits(folder)
    run("convert", folder, tmp_path / "maxtext")
    run("convert", tmp_path / "maxtext", tmp_path / "back")
    for each in folder, tmp_path / "maxtext", tmp_path / "back":
        assert_close(load_model(each, dtype="float32")(TOKENS), expected)
    if name != GLM_FLASH:  # transformers has its head only beside its tower.
        assert_close(models.reference_logits(tmp_path / "back"), expected)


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


@families(in_ci=[V4, QWEN])
def test_rejected_drafts_leave_no_trace(folder):
    prompts = np.tile(TOKENS[:, :9], 4)[:, :33] % 5
    config = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 1}
    with drafts.drafting(folder, config, skip_tokenizer_init=True) as llm:
        results = tokens_of(generate(llm, prompts, max_tokens=60))
        drafted, accepted = drafts.counts(llm)
    assert drafted > accepted + 10
    for prompt, tokens in zip(prompts, results, strict=True):
        models.assert_greedy(folder, prompt, tokens)


@families(in_ci=[HY, V4, GLM_FLASH, QWEN])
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


@families(in_ci=[V4, QWEN])
def test_bfloat16_and_int8_stay_near(folder):
    """A near-tie among keys or experts may fall the other way, so this goes by the median."""
    logits = in_two_chunks(runner_for(folder, dtype="bfloat16", quantization="int8"))
    expected = models.reference_logits(folder)
    assert np.median(np.abs(logits - expected)) < 0.1 * expected.std()


@families(in_ci=[GLM, V4, GLM_FLASH, QWEN])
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


@families(in_ci=[HY, V4, GLM_FLASH, QWEN])
def test_gradients_are_transformers(folder):
    """The embedding's gradient has passed back through every layer."""
    weights = np.random.default_rng(0).standard_normal((*TOKENS.shape, 256), np.float32)
    theirs = models.reference_model.__wrapped__(folder).requires_grad_(True)
    logits = theirs(torch.tensor(TOKENS).long(), use_cache=False).logits
    (logits * torch.tensor(weights)).mean().backward()
    expected = theirs.get_input_embeddings().weight.grad.numpy()
    found = nnx.grad(lambda model: (model(TOKENS) * weights).mean())(
        load_model(folder, dtype="float32")
    )
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(found))
    rows = np.arange(256) != theirs.get_input_embeddings().padding_idx
    ours = np.asarray(found["token_embedder"]["embedding"][...])
    assert_close(ours[rows], expected[rows], 1e-4 * np.abs(expected).max())


@families(in_ci=[V4, QWEN])
def test_packed_segments_and_left_padding_change_nothing(folder):
    model, expected = load_model(folder, dtype="float32"), models.reference_logits(folder)
    row = np.r_[TOKENS[1, :5], TOKENS[0, :22], TOKENS[1, :21]][None]
    segments = np.repeat([0, 1, 2], [5, 22, 21])[None]
    positions = np.r_[0:5, 0:22, 0:21][None]
    assert_close(model(row, positions, segments)[0, 5:], np.r_[expected[0, :22], expected[1, :21]])
    mask = np.broadcast_to(np.arange(48) >= 5, (1, 48, 48))
    assert_close(model(row, np.arange(-5, 43).clip(0)[None], mask=mask)[0, 5:27], expected[0, :22])


@families(in_ci=[GLM])
def test_prefix_trees_take_the_padded_step(folder, tmp_path):
    # The first streams are equal, so with a small epsilon the norm cancels their mixing weights.
    folder = with_fields(folder, tmp_path / "model", rms_norm_eps=0.3)
    batch = [packed.example()]
    found = packed.packed_step(rl.actor_of(folder), batch)
    packed.assert_same_step(found, packed.step(rl.actor_of(folder), batch))


@families(in_ci=[V4, QWEN])
def test_a_rollout_follows_its_actor(folder):
    actor = rl.actor_of(folder)
    rollout = MaxTextRollout(actor, None, None, rl.rollout_config())
    rl.perturb(actor)
    assert rl.gap(rollout, actor) > 1e-2
    rollout.update_params(nnx.state(actor, nnx.Param))
    assert rl.gap(rollout, actor) < 1e-4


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


def test_deepseek_v4_as_it_is_published(tmp_path):
    """DeepSeek's own names; FP8 in blocks and FP4 experts, with powers of 2 as `scale`."""
    fields = (
        ROWS[V4]
        | FIELDS[V4]
        | {"hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 32}
    )
    plain = models.random_model(tmp_path / "plain", V4, **fields)
    scheme = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [8, 8]}
    coded = with_fields(plain, tmp_path / "coded", expert_dtype="fp4", quantization_config=scheme)
    decoded, encoded = load_file(plain / "model.safetensors"), {"mtp.0.norm.weight": torch.ones(64)}
    fp4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    generator = torch.Generator().manual_seed(0)
    for name, tensor in decoded.items():
        own = (
            name.removeprefix("model.")
            .replace("embed_tokens", "embed")
            .replace("hc_head.", "hc_head_")
        )
        own = own.replace("hc_head_hc_", "hc_head_")
        block = (1, 32) if ".experts." in name else (8, 8)
        if not any(part in name for part in (".experts.", "shared_experts", "attn.wq_", "wo_")):
            encoded[own] = tensor
            continue
        counts = tensor.shape[0] // block[0], tensor.shape[1] // block[1]
        scales = 2.0 ** torch.randint(-5, -3, counts, generator=generator)
        spread = torch.kron(scales, torch.ones(block))
        if block == (8, 8):
            encoded[own] = (tensor / spread).to(torch.float8_e4m3fn)
            decoded[name] = encoded[own].float() * spread
        else:
            codes = torch.randint(0, 16, tensor.shape, generator=generator, dtype=torch.uint8)
            encoded[own] = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int8)
            decoded[name] = torch.cat([fp4, -fp4])[codes.long()] * spread
        encoded[own.replace(".weight", ".scale")] = scales.to(torch.float8_e8m0fnu)
    assert {
        "embed.weight",
        "head.weight",
        "hc_head_fn",
        "layers.0.attn.wo_a.scale",
    } <= encoded.keys()
    for folder, tensors in (plain, decoded), (coded, encoded):
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    runner = runner_for(coded, quantize_activations=False)
    assert_close(in_two_chunks(runner), models.reference_logits(plain))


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


def test_hashes_of_another_seed_are_refused(folder_of, tmp_path):
    with pytest.raises(WeightsError, match="layer_multipliers is not what config"):
        load_model(with_fields(folder_of(QWEN), tmp_path / "other", seed=1))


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


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        (V32, {"q_lora_rank": None}, "q_lora_rank"),
        (V32, {"index_topk_freq": 2, "num_hidden_layers": 4}, "indexer_types"),
        (V32, {"index_head_dim": 6}, "index_head_dim"),
        (GLM, {"index_topk_pattern": "SFFF"}, "no earlier selection"),
        (GLM, {"index_topk_pattern": "FS"}, "index_topk_pattern"),
        (GLM, {"indexer_rope_interleave": False}, "indexer_rope_interleave"),
        (HY, {"swiglu_limit": 0}, "swiglu_limit"),
        (V4, {"layer_types": None, "compress_ratios": [0, 4, 64]}, "compress_ratios"),
        (V4, {"o_groups": 3}, "o_groups"),
        (KIMI, {"linear_attn_config": {"full_attn_layers": [], "kda_layers": [1]}}, "kda_layers"),
        (GLM_FLASH, {"index_kpool": 3}, "index_kpool"),
        (GLM_FLASH, {"index_kpool_always_select_tail": False}, "always_select_tail"),
        (QWEN, {"ple_layer_ids": [3]}, "linear attention"),
        (QWEN, {"eos_token_id": None}, "eos_token_id"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(name, changes, named):
    with pytest.raises(ConfigError, match=named):
        read_config(
            {"model_type": name, "num_hidden_layers": 2, **ROWS[name], **FIELDS[name], **changes}
        )


@given(
    st.sampled_from(list(FIELDS)),
    st.data(),
    st.sampled_from(
        [None, -1, 0, 3, 1.5, float("nan"), True, "", "x", [], [1], [[]], {}, {"a": 1}, 2**70]
    ),
)
def test_any_wrong_value_gives_a_model_or_a_config_error(name, data, value):
    values = {"model_type": name, "num_hidden_layers": 2, **ROWS[name], **FIELDS[name]}
    values[data.draw(st.sampled_from(sorted(values)))] = value
    try:
        assert read_config(values).layers
    except ConfigError as error:
        assert "config.json" in str(error)
