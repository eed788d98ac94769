"""Scores of pairs through vLLM's `LLM`, against transformers' and sentence-transformers'."""

import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder
from vllm import PoolingParams
from vllm.exceptions import VLLMValidationError

from tests.helpers import models, sentence_models
from tests.helpers.engines import engine
from tests.helpers.models import assert_close
from tests.helpers.sentence_models import PAIR, PROMPTS, TEXTS, TOLERANCE, decoder

QUERY = "w30 w31 w32"
PAIRS = [(QUERY, text) for text in TEXTS]
NO, YES = 11, 12
ORIGINAL = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": [f"w{NO}", f"w{YES}"],
    "is_original_qwen3_reranker": True,
}


def score(llm, variables=None, **options):
    params = PoolingParams(extra_kwargs=variables and {"chat_template_kwargs": variables})
    results = llm.score(QUERY, TEXTS, pooling_params=params, use_tqdm=False, **options)
    return [result.outputs.score for result in results]


def last_logits(folder, text):
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids
    return torch.tensor(models.reference_logits(folder, [ids])[0, -1])


def test_the_original_qwen3_reranker(tmp_path):
    folder = models.copy_of("qwen3", tmp_path / "m", pad_token_id=8)  # The template ends with it.
    models.write_tokenizer(folder, bos=False)
    template = (
        "{{ instruction | default('w13') }} w9 {{ messages[0].content }} w10 "
        "{{ messages[1].content }} w7 w8"
    )
    refusals = {
        "chat_template is needed": {},
        "whose role is document": {"chat_template": "{{ messages[0].content }}"},
        "style is not a variable": {"chat_template": template, "variables": {"style": "w3"}},
        "instruction is not shown": {
            "chat_template": "{{ messages[-2].content }} {{ messages[-1].content }} instruction",
            "variables": {"instruction": "w3"},
        },
    }
    with engine(folder, hf_overrides=ORIGINAL) as llm:
        given = {
            "w13": score(llm, chat_template=template),
            "w14": score(llm, {"instruction": "w14"}, chat_template=template),
        }
        for message, options in refusals.items():
            with pytest.raises(VLLMValidationError, match=message):
                score(llm, **options)
    for instruction, scores in given.items():
        logits = [last_logits(folder, f"{instruction} w9 {QUERY} w10 {t} w7 w8") for t in TEXTS]
        assert_close(scores, torch.stack(logits)[:, [NO, YES]].softmax(-1)[:, 1], TOLERANCE)


@pytest.mark.slow
def test_tokens_as_labels(tiny_llama):
    overrides = {"classifier_from_token": ["w5", "w3", "w9"], "method": "no_post_processing"}
    with engine(tiny_llama, convert="classify", hf_overrides=overrides) as llm:
        (result,) = llm.classify(TEXTS[0], use_tqdm=False)
    expected = last_logits(tiny_llama, TEXTS[0])[[5, 3, 9]].softmax(-1)
    assert_close(result.outputs.probs, expected, TOLERANCE)


def test_a_cross_encoder_that_answers_with_a_token(tmp_path):
    source = decoder(tmp_path / "decoder", chat_template=PAIR)
    settings = {"prompts": PROMPTS, "default_prompt_name": "query"}
    model = sentence_models.cross_encoder(
        tmp_path / "m", source, YES, NO, activation_fn=torch.nn.Identity(), **settings
    )
    with engine(tmp_path / "m") as llm:
        assert_close(score(llm), model.predict(PAIRS), TOLERANCE)
        instructed = score(llm, {"instruction": "w14"})
        assert_close(instructed, model.predict(PAIRS, prompt="w14"), TOLERANCE)
        model.max_seq_length = 24
        cut = score(llm, tokenization_kwargs={"truncate_prompt_tokens": 24})
        assert_close(cut, model.predict(PAIRS), TOLERANCE)


@pytest.mark.parametrize("writer", ["transformers", models.slow_unless(False, "CrossEncoder")])
def test_a_reranker_with_a_score_head(writer, tmp_path):
    folder = decoder(tmp_path / "converted")
    theirs = models.with_score_head("qwen3", folder, "Sequence", num_labels=1, pad_token_id=0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    activation = torch.nn.Sigmoid()
    if writer == "CrossEncoder":
        activation = torch.nn.Tanh()
        model = CrossEncoder(str(folder), activation_fn=activation, device="cpu")
        model.save(str(folder := tmp_path / "saved"), create_model_card=False)
    with engine(folder) as llm:
        given = {
            limit: score(llm, tokenization_kwargs={"truncate_prompt_tokens": limit})
            for limit in (None, 8)
        }
        with pytest.raises(VLLMValidationError, match="instruction has no effect"):
            score(llm, {"instruction": "w3"})
    for limit, scores in given.items():
        cut = {"truncation": bool(limit), "max_length": limit}
        ids = [torch.tensor([tokenizer(*pair, **cut).input_ids]) for pair in PAIRS]
        assert_close(scores, [activation(theirs(each).logits).item() for each in ids], TOLERANCE)


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("qwen3", {"classifier_from_token": ["no", "w3"]}, "'no', which is not one token"),
        ("qwen3", {"classifier_from_token": ["w3"]}, "give two tokens"),
        ("qwen3", {"is_original_qwen3_reranker": False}, "method is None"),
        ("gemma2", {"architectures": ["Gemma2ForSequenceClassification"]}, "caps its logits"),
    ],
)
def test_refusals(family, overrides, message, tmp_path):
    with (
        pytest.raises(ValueError, match=message),
        engine(decoder(tmp_path / "m", family), hf_overrides=ORIGINAL | overrides),
    ):
        pass
