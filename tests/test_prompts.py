import pytest
import tokenizers

from maxtext_vllm import initialize
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.prompts import encode, generation_budget, sampling_options, templated
from tests.helpers import models


@pytest.mark.parametrize(
    ("bos", "prompt", "chat", "expected"),
    [
        (True, "w7 w8", False, [1, 7, 8]),
        (True, "<s> w4 w7 w5", False, [1, 4, 7, 5]),
        (True, "w7", True, [1, 4, 7, 5]),
        (False, "w7 w8", False, [7, 8]),
        (False, "w7", True, [4, 7, 5]),
    ],
)
def test_a_prompt_has_one_bos_if_the_tokenizer_has_any(bos, prompt, chat, expected, tmp_path):
    tokenizer = models.write_tokenizer(tmp_path, bos=bos)
    assert templated(initialize(prompt=prompt, use_chat_template=chat), tokenizer) == expected


TURNS = "{% for m in messages %}w4 {{ m.content }} </s> {% endfor %}w5"
TEMPLATES = {
    "with BOS": "{{ bos_token }} " + TURNS,
    "without BOS": TURNS,
    "default system": "{% if messages[0].role != 'system' %}w4 w9 </s> {% endif %}" + TURNS,
    "no system": "{{ raise_exception('no') if messages[0].role == 'system' }}" + TURNS,
    "bare system": "{% for m in messages %}{{ 'w4 ' * (m.role == 'user') }}{{ m.content }} "
    "{% endfor %}w5",
    "thinking": TURNS + "{{ ' w10' if enable_thinking is false else ' w11' }}",
}


@pytest.mark.parametrize("added", ["$A", "<s> $A", "$A </s>", "<s> $A </s>"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_plain_and_templated_text_get_transformers_ids(name, added, tmp_path):
    tokenizer = models.write_tokenizer(tmp_path)
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        added, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    tokenizer.chat_template = TEMPLATES[name]
    for text in "w7 w8", "w4 w7", "w7 </s> w8":
        assert encode(tokenizer, text) == tokenizer.encode(text)
        assert templated(initialize(prompt=text), tokenizer) == tokenizer.encode(text)
    conversations = [["user"], ["user", "assistant", "user"], ["system", "user"]]
    for roles in conversations[: 2 if name == "no system" else 3]:
        messages = [{"role": role, "content": f"w{20 + n}"} for n, role in enumerate(roles)]
        for options in {}, {"enable_thinking": False}:
            options = options | {"add_generation_prompt": True}
            text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
            ids = tokenizer.apply_chat_template(messages, **options)["input_ids"]
            assert encode(tokenizer, text) == ids
            assert encode(tokenizer, text + " w30") == [*ids, 30]


def test_lengths_are_honoured_and_a_prompt_is_never_cut():
    assert generation_budget(initialize(max_target_length=10, max_prefill_length=4), 4) == 6
    with pytest.raises(ConfigError, match="max_prefill_length"):
        generation_budget(initialize(max_prefill_length=4), 5)
    with pytest.raises(ConfigError, match="max_target_length"):
        generation_budget(initialize(max_target_length=4), 4)


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        (None, (0.7, 0.9, 5)),
        ("greedy", (0.0, 1.0, 0)),
        ("weighted", (0.7, 1.0, 0)),
        ("nucleus", (0.7, 0.9, 0)),
        ("topk", (0.7, 1.0, 5)),
        ("composite", (0.7, 0.9, 5)),
    ],
)
def test_a_strategy_picks_its_settings(strategy, expected):
    config = initialize(
        decode_sampling_strategy=strategy,
        decode_sampling_temperature=0.7,
        decode_sampling_nucleus_p=0.9,
        decode_sampling_top_k=5,
    )
    assert tuple(sampling_options(config).values()) == expected
