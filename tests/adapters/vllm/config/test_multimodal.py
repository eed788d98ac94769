"""A multimodal checkpoint, as transformers writes it, serves its text model."""

import base64
import io

import pytest
from PIL import Image
from vllm.exceptions import VLLMValidationError

from tests.helpers import models
from tests.helpers.engines import engine
from tests.helpers.models import Fixture, assert_close, slow_unless
from tests.helpers.served_logits import served_logits

QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 28}
PROJECTOR = dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 16)
WRAPPERS = {
    "qwen3.5": ("qwen3_5", QWEN_VISION),
    "qwen3.5-moe": ("qwen3_5_moe", QWEN_VISION),
    "gemma4": ("gemma4", VISION | {"num_key_value_heads": 2, "position_embedding_size": 8}),
    "llama4": ("llama4", VISION | PROJECTOR),
}


def multimodal(name, folder):
    import transformers

    model_type, vision = WRAPPERS[name]
    text = models.reference_model(Fixture(name).hf)
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=models.config_of(name),
        vision_config=vision,
        tie_word_embeddings=text.config.tie_word_embeddings,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    decoder = model.get_decoder()
    getattr(decoder, "model", decoder).load_state_dict(text.model.state_dict())
    model.get_output_embeddings().load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(folder)
    models.write_tokenizer(folder)
    return folder


@pytest.mark.parametrize("name", [slow_unless(n == "qwen3.5", n) for n in WRAPPERS])
def test_text_is_served_and_an_image_is_refused(name, tmp_path):
    image = Image.new("RGB", (28, 28))
    png = io.BytesIO()
    image.save(png, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
    with engine(multimodal(name, tmp_path), logprobs_mode="raw_logits", max_logprobs=-1) as llm:
        with pytest.raises(VLLMValidationError, match="image input"):
            llm.chat([message], chat_template_content_format="openai")
        with pytest.raises(VLLMValidationError, match="image input"):
            llm.generate({"prompt": "w5", "multi_modal_data": {"image": image}})
        with pytest.raises(VLLMValidationError, match="image input"):
            llm.generate({"prompt_token_ids": [5], "multi_modal_data": {"image": image}})
        expected = models.reference_logits(Fixture(name).hf)
        assert_close(served_logits(llm), expected, Fixture(name).tolerance)
