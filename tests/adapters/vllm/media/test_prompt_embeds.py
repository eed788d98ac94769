"""A text model gives for prompt embeddings what transformers gives for `inputs_embeds`."""

import numpy as np
import pytest
import torch
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError

from tests.helpers import models
from tests.helpers.engines import engine
from tests.helpers.media_files import image_part, saved, tensor_text, user, web_server
from tests.helpers.vision_models import picture

TOLERANCE = 1e-3
GREEDY = {"temperature": 0, "max_tokens": 4, "logprobs": -1, "ignore_eos": True}


@pytest.fixture(
    scope="module", params=[models.slow_unless(n == "llama", n, False) for n in ("llama", "gemma3")]
)
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    fixture = models.Fixture({"llama": "llama3.1"}.get(request.param, request.param))
    models.reference_model(fixture.hf).save_pretrained(folder)
    models.write_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    settings = {"allowed_media_domains": ["127.0.0.1"], "max_logprobs": -1}
    with engine(folder, enable_prompt_embeds=True, **settings) as llm:
        yield llm


@pytest.fixture(scope="module")
def model(folder):
    return models.reference_model(folder).requires_grad_(False)


def random_rows(model, count, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, model.config.hidden_size, generator=generator)


def embedded(model, tokens):
    return model.get_input_embeddings()(torch.tensor(list(tokens), dtype=torch.long))


def answer(llm, prompt, **options):
    return llm.generate(prompt, SamplingParams(**GREEDY | options), use_tqdm=False)[0]


def assert_as_transformers(model, rows, result):
    for output in result.outputs:
        inputs = torch.cat([rows, embedded(model, output.token_ids[:-1])])
        expected = model(inputs_embeds=inputs[None]).logits[0, len(rows) - 1 :].log_softmax(-1)
        actual = [[row[token].logprob for token in sorted(row)] for row in output.logprobs]
        assert np.abs(np.array(actual) - expected.detach().numpy()).max() < TOLERANCE


def test_in_chunks_with_samples_and_after_a_prefix_hit(llm, model):
    rows = random_rows(model, 70, 0)
    first = answer(llm, {"prompt_embeds": rows}, n=3, temperature=1, seed=0)
    assert_as_transformers(model, rows, first)
    longer = torch.cat([rows, random_rows(model, 5, 1)])
    again = answer(llm, {"prompt_embeds": longer[None].double().requires_grad_()})
    assert again.num_cached_tokens
    assert_as_transformers(model, longer, again)
    for other in -rows, rows[:1]:
        assert_as_transformers(model, other, answer(llm, {"prompt_embeds": other}))


def test_token_zero_is_not_taken_for_an_embedding_of_zeros(llm, model):
    zeros = 0 * random_rows(model, 70, 0).abs()
    for are_tokens, rows in (True, embedded(model, [0] * 70)), (False, zeros):
        kinds = {"prompt_token_ids": [0] * 70, "prompt_is_token_ids": [are_tokens] * 70}
        result = answer(llm, {"prompt_embeds": zeros, **kinds})
        assert not result.num_cached_tokens
        assert_as_transformers(model, rows, result)


def test_penalties_count_no_token_for_an_embedding(llm, model):
    rows = random_rows(model, 20, 2)
    options = {"repetition_penalty": 50.0, "max_new_tokens": 8, "min_new_tokens": 8}
    options |= {"do_sample": False, "eos_token_id": None}
    expected = model.generate(inputs_embeds=rows[None], **options)[0].tolist()
    result = answer(llm, {"prompt_embeds": rows}, repetition_penalty=50.0, max_tokens=8)
    assert list(result.outputs[0].token_ids) == expected


def test_a_part_of_a_chat(llm, model):
    rows = random_rows(model, 20, 3)
    template = (
        "{% for m in messages %}{% for p in m.content %}{{ p.text }} {% endfor %}{% endfor %}"
    )
    messages = user("w5 w6", {"type": "prompt_embeds", "data": tensor_text(rows)}, "w7")
    (result,) = llm.chat(messages, SamplingParams(**GREEDY), chat_template=template, use_tqdm=False)
    whole = torch.cat([embedded(model, [5, 6]), rows, embedded(model, [7])])
    assert_as_transformers(model, whole, result)
    with pytest.raises(VLLMValidationError, match="more text beside"):
        llm.chat(messages + user("w5 " * 200), chat_template=template)


def test_refusals(llm, model):
    rows = random_rows(model, 4, 0)
    for bad in rows.log(), rows.long(), rows[:0], rows[:, :-1], rows[0], rows.numpy():
        with pytest.raises(VLLMValidationError, match="prompt_embeds"):
            answer(llm, {"prompt_embeds": bad})
    with pytest.raises(VLLMValidationError, match="prompt_is_token_ids"):
        answer(llm, {"prompt_embeds": rows, "prompt_token_ids": [1] * 4})
    with pytest.raises(VLLMValidationError, match="prompt_logprobs"):
        answer(llm, {"prompt_embeds": rows}, prompt_logprobs=1)
    with pytest.raises(VLLMValidationError, match="length"):
        answer(llm, {"prompt_embeds": random_rows(model, 200, 0)})


def test_a_text_model_fetches_no_image(llm):
    with web_server({"/a": saved(picture(0))}) as (port, asked):
        messages = user(image_part(f"http://127.0.0.1:{port}/a"))
        with pytest.raises(VLLMValidationError, match="image input is not served"):
            llm.chat(messages)
    assert not asked
