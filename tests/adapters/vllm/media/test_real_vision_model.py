"""SmolVLM through `vllm serve` and the `openai` client, against transformers in float32."""

import numpy as np
import openai
import pytest

from benchmarks.common import VISION_MODEL, downloaded
from benchmarks.images import as_address, drawing
from tests.helpers import vision_models
from tests.helpers.servers import serving

pytestmark = pytest.mark.slow
NEW = 12
WIDE = 800, 200  # It makes five tiles, where a square makes seventeen.


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A step of 96 tokens ends within nearly every image."""
    flags = "--max-model-len 2048 --max-num-batched-tokens 96 --max-num-seqs 2 --enforce-eager"
    flags += " --enable-prompt-tokens-details"
    with serving(downloaded(VISION_MODEL), tmp_path_factory.mktemp("vlm"), *flags.split()) as it:
        yield it


def answer(server, images, question):
    parts = [{"type": "image_url", "image_url": {"url": as_address(each)}} for each in images]
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    return client.chat.completions.create(
        model="m",
        messages=[{"role": "user", "content": [*parts, {"type": "text", "text": question}]}],
        temperature=0,
        max_tokens=NEW,
        logprobs=True,
        extra_body={"return_token_ids": True},
    )


def check(images, question, *answers):
    model, processor = vision_models.reference(downloaded(VISION_MODEL))
    content = [*({"type": "image"} for _ in images), {"type": "text", "text": question}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    inputs = processor(text=text, images=images, return_tensors="pt")
    tokens = answers[0].choices[0].token_ids
    expected = vision_models.continued(model, inputs, tokens)
    assert tokens == expected.argmax(-1).tolist()
    for each in answers:
        assert each.prompt_token_ids == inputs["input_ids"][0].tolist()
        assert each.choices[0].token_ids == tokens
        scores = [token.logprob for token in each.choices[0].logprobs.content]
        np.testing.assert_allclose(scores, expected.max(-1), atol=1e-3, rtol=0)


def test_one_image_a_prefix_hit_and_another_image_under_the_same_words(server):
    question = "What color is the shape?"
    first, other = [drawing(0, *WIDE)], [drawing(1, *WIDE)]
    new, again, third = (answer(server, images, question) for images in (first, first, other))
    hits = [each.usage.prompt_tokens_details.cached_tokens for each in (new, again, third)]
    assert hits[0] == hits[2] == 0 and hits[1] > 320
    assert new.choices[0].message.content != third.choices[0].message.content
    check(first, question, new, again)
    check(other, question, third)


@pytest.mark.parametrize(
    "size", [WIDE[::-1], pytest.param((640, 640), marks=pytest.mark.exhaustive)]
)
def test_several_images(server, size):
    images = [drawing(2, *WIDE), drawing(3, *size)]
    check(images, "Describe both.", answer(server, images, "Describe both."))
