"""Embeddings through vLLM's `LLM`, against sentence-transformers' and transformers'."""

import numpy as np
import pytest
import torch
from sentence_transformers.base.modules import Dense, Normalize
from sentence_transformers.sentence_transformer.modules import Dropout, LayerNorm
from vllm import PoolingParams
from vllm.exceptions import VLLMValidationError
from vllm.pooling_params import LateChunkingParams

from tests.helpers import models, quantized, sentence_models
from tests.helpers.engines import core_of, engine
from tests.helpers.models import TOKENS, Fixture, assert_close, slow_unless
from tests.helpers.sentence_models import CHAT, PROMPTS, TEXTS, TOLERANCE, decoder, embedder

IDS = [row.tolist() for row in (TOKENS[0, :40], TOKENS[1, :7])]
INPUTS = [{"prompt_token_ids": ids} for ids in IDS]


def embed(llm, inputs, tokenization=None, **options):
    results = llm.embed(
        inputs,
        pooling_params=PoolingParams(**options),
        tokenization_kwargs=tokenization,
        use_tqdm=False,
    )
    return np.array([result.outputs.embedding for result in results])


def hidden_states(folder, ids):
    return models.reference_model(folder).model(torch.tensor([ids])).last_hidden_state[0].numpy()


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    return sentence_models.qwen3_embedding(tmp_path_factory.mktemp("qwen3"))


class TestQwen3Embedding:
    @pytest.fixture(scope="class")
    @staticmethod
    def llm(qwen3):
        with engine(qwen3[0], max_model_len=None, hf_overrides={"is_matryoshka": True}) as llm:
            yield llm

    def test_with_and_without_a_prefix_hit(self, llm, qwen3):
        for cached in 0, 32:
            results = llm.embed(TEXTS, use_tqdm=False)
            assert results[0].num_cached_tokens == cached
            given = [result.outputs.embedding for result in results]
            assert_close(given, qwen3[1].encode(TEXTS), TOLERANCE)

    def test_dimensions(self, llm, qwen3):
        expected = qwen3[1].encode(TEXTS, truncate_dim=8, normalize_embeddings=True)
        assert_close(embed(llm, TEXTS, dimensions=8), expected, TOLERANCE)

    def test_a_long_text_is_refused_or_cut_before_its_end_token(self, llm, qwen3):
        tokens = np.concatenate([TOKENS[0, :40], TOKENS[1, :40]])
        text = sentence_models.words(tokens)
        with pytest.raises(VLLMValidationError, match="maximum context length is 64"):
            embed(llm, text)
        ends = {None: text, "right": text, "left": sentence_models.words(tokens[-62:])}
        for side, kept in ends.items():
            given = embed(llm, text, {"truncate_prompt_tokens": -1, "truncation_side": side})
            assert_close(given, qwen3[1].encode([kept]), TOLERANCE)

    def test_a_score_is_the_cosine(self, llm, qwen3):
        params = PoolingParams(extra_kwargs={"max_tokens_per_doc": 7})
        results = llm.score(TEXTS[1], TEXTS, pooling_params=params, use_tqdm=False)
        query, *others = qwen3[1].encode(
            [TEXTS[1], sentence_models.words(TOKENS[0, :7]), *TEXTS[1:]]
        )
        assert_close([result.outputs.score for result in results], others @ query, TOLERANCE)

    def test_the_weights_return_after_sleep(self, llm, qwen3):
        llm.sleep(2)
        llm.wake_up()
        llm.collective_rpc("reload_weights")
        assert_close(embed(llm, TEXTS), qwen3[1].encode(TEXTS), TOLERANCE)

    def test_what_would_be_ignored_is_refused(self, llm):
        instruction = PoolingParams(extra_kwargs={"chat_template_kwargs": {"instruction": "w3"}})
        calls = {
            "padding would": lambda: embed(llm, "w3", {"padding": "max_length"}),
            "leaves no room": lambda: embed(llm, "w3 w4", {"truncate_prompt_tokens": 2}),
            "extra_kwargs": lambda: embed(llm, "w3", extra_kwargs={"prompt_length": "1"}),
            "instruction has no": lambda: llm.score("w3", "w4", pooling_params=instruction),
            "chat_template has no": lambda: llm.score("w3", "w4", chat_template=CHAT),
        }
        for message, call in calls.items():
            with pytest.raises(VLLMValidationError, match=message):
                call()


def test_every_mode_and_layer_in_chunks_and_after_preemption(tmp_path, monkeypatch):
    torch.manual_seed(0)
    source = decoder(tmp_path / "decoder", "llama3.1")
    modes = "weightedmean", "cls", "max", "mean", "mean_sqrt_len_tokens", "lasttoken"
    width = models.config_of("llama3.1")["hidden_size"] * len(modes)
    norm = LayerNorm(24)
    for parameter in norm.parameters():
        torch.nn.init.normal_(parameter)
    layers = (
        Dense(width, 24, use_residual=True),
        Dropout(),
        norm,
        Normalize(),
        Dense(24, 24, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        Dense(24, 12, activation_function=None),
    )
    settings = {"prompts": PROMPTS, "default_prompt_name": "query", "include_prompt": False}
    model = embedder(tmp_path / "m", source, modes, *layers, **settings)
    with engine(tmp_path / "m") as llm:
        scheduler = core_of(llm).scheduler
        schedule = scheduler.schedule
        preempted = []

        def preempt_once(*args, **kwargs):
            if not preempted and any(r.num_computed_tokens > 16 for r in scheduler.running):
                preempted.append(scheduler.reset_prefix_cache(reset_running_requests=True))
            return schedule(*args, **kwargs)

        monkeypatch.setattr(scheduler, "schedule", preempt_once)
        given = embed(llm, TEXTS)
        normalized = embed(llm, TEXTS, use_activation=True)
        params = PoolingParams(extra_kwargs={"prompt_length": 7})
        nothing, other = llm.encode(INPUTS[::-1], params, pooling_task="embed", use_tqdm=False)
    assert preempted == [True]
    assert_close(given, model.encode(TEXTS), TOLERANCE)
    assert_close(normalized, model.encode(TEXTS, normalize_embeddings=True), TOLERANCE)
    assert "only what follows its prompt" in nothing.error.message
    assert other.error is None


def test_a_folder_that_embeds_through_its_chat_template(tmp_path):
    source = decoder(tmp_path / "decoder", chat_template=CHAT)
    transformer = {
        "max_seq_length": 32,
        "processing_kwargs": {"chat_template": {"add_generation_prompt": True}},
    }
    settings = {"prompts": PROMPTS, "default_prompt_name": "query", "truncate_dim": 10}
    settings |= {"transformer": transformer, "similarity_fn_name": "dot"}
    model = embedder(tmp_path / "m", source, "mean", Normalize(), **settings)
    with engine(tmp_path / "m", max_model_len=None) as llm:
        given = embed(llm, TEXTS, {"truncate_prompt_tokens": -1})
        with pytest.raises(VLLMValidationError, match="similarity_fn_name of this model is dot"):
            llm.score("w3", "w4")
    assert_close(given, model.encode(TEXTS), TOLERANCE)


@pytest.mark.parametrize("pooling", [slow_unless(name == "MEAN", name) for name in ("MEAN", "CLS")])
def test_a_maxtext_checkpoint_is_pooled_as_asked(pooling, tiny_llama):
    fixture = Fixture("llama3.1")
    arguments = {
        "hf_config_path": str(fixture.hf),
        "additional_config": {"maxtext_config": {"model_name": fixture.model_name}},
        "pooler_config": {"pooling_type": pooling},
    }
    with engine(fixture.path, convert="embed", tokenizer=str(tiny_llama), **arguments) as llm:
        given = embed(llm, INPUTS, use_activation=False)
    states = [hidden_states(fixture.hf, ids) for ids in IDS]
    assert_close(given, [x.mean(0) if pooling == "MEAN" else x[0] for x in states], TOLERANCE)


def test_token_embed(tiny_llama):
    with engine(tiny_llama, runner="pooling", pooler_config={"task": "token_embed"}) as llm:
        for _ in range(2):  # A prefix hit would have no rows.
            results = llm.encode(INPUTS, pooling_task="token_embed", use_tqdm=False)
        refused = {
            "late_chunking_params": LateChunkingParams(2),
            "skip_reading_prefix_cache": False,
        }
        for name, value in refused.items():
            with pytest.raises(VLLMValidationError, match=name):
                llm.encode("w3", PoolingParams(**{name: value}), pooling_task="token_embed")
    for ids, result in zip(IDS, results, strict=True):
        assert_close(result.outputs.data, unit(hidden_states(tiny_llama, ids)), TOLERANCE)


@pytest.mark.parametrize(
    "family", [slow_unless(False, name, name == "qwen3.5") for name in models.FAMILIES]
)
def test_each_family_as_sentence_transformers_saves_it(family, tmp_path):
    model = embedder(tmp_path / "m", decoder(tmp_path / "decoder", family), "mean", Normalize())
    with engine(tmp_path / "m") as llm:
        assert_close(embed(llm, TEXTS), model.encode(TEXTS, batch_size=1), TOLERANCE)


@pytest.mark.slow
def test_an_adapter_is_merged_at_load(tiny_llama, tmp_path):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(models.reference_model.__wrapped__(tiny_llama), config)
    adapted.save_pretrained(tmp_path)
    settings = {"maxtext_config": {"hf_lora_adapter_path": str(tmp_path)}}
    with engine(tiny_llama, runner="pooling", additional_config=settings) as llm:
        (given,) = embed(llm, INPUTS[:1], use_activation=False)
    states = adapted.merge_and_unload().model(torch.tensor(IDS[:1])).last_hidden_state
    assert_close(given, states[0, -1].detach(), TOLERANCE)


@pytest.mark.slow
def test_quantized_weights_over_two_devices(tmp_path, tiny_llama):
    plain, packed = quantized.fp8_pair(Fixture("qwen3").hf, tmp_path)
    settings = {"maxtext_config": {"quantize_activations": False}}
    arguments = {"tensor_parallel_size": 2, "additional_config": settings}
    with engine(packed, runner="pooling", tokenizer=str(tiny_llama), **arguments) as llm:
        given = embed(llm, INPUTS)
    assert_close(given, [unit(hidden_states(plain, ids)[-1]) for ids in IDS], TOLERANCE)
