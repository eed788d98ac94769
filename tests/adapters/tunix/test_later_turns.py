"""The ids of an agent's later turns, against transformers' for the whole conversation."""

import pytest
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.rl.agentic import utils
from tunix.rl.agentic.parser.chat_template_parser.parser import DefaultChatTemplateParser

from maxtext_vllm.adapters.tunix.tokens import RolloutTokens
from tests.helpers import models, rl

WITH_BOS = "<s>{% for m in messages %} w4 {{ m.content }} </s>{% endfor %}"


@pytest.mark.parametrize("roles", [["user"], ["tool", "tool"]], ids="-".join)
@pytest.mark.parametrize("real", [True, False], ids=["a default system message", "BOS"])
def test_the_turns_join_to_transformers_ids(real, roles, request, tmp_path):
    if real:
        tokenizer = rl.tokenizer_of(request.getfixturevalue("smollm"))
    else:
        tokenizer = models.write_tokenizer(tmp_path)
        tokenizer.chat_template = WITH_BOS + "{{ ' w4' if add_generation_prompt }}"
    parser = DefaultChatTemplateParser(tokenizer)
    question = {"role": "user", "content": "w7"}
    later = [{"role": role, "content": "w9"} for role in roles]
    ids = RolloutTokens(tokenizer, ()).encode(parser.parse([question], True, True))
    ids += [*tokenizer.encode("w8", add_special_tokens=False), tokenizer.eos_token_id]
    ids += utils.tokenize_and_generate_masks(
        later, TokenizerAdapter(tokenizer), parser, False, True
    )[0]
    whole = [question, {"role": "assistant", "content": "w8"}, *later]
    assert ids == tokenizer.apply_chat_template(whole, add_generation_prompt=True)["input_ids"]
