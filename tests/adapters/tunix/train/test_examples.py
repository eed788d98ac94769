"""Which tokens of a row SFT and DPO train on."""

import copy
import json

import pyarrow
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from maxtext_vllm.adapters.tunix.train.data.examples import Demonstrations, Preferences
from maxtext_vllm.adapters.tunix.train.data.images import Images
from maxtext_vllm.adapters.tunix.train.data.pictures import Origin
from maxtext_vllm.adapters.tunix.train.settings.supervised import read_settings
from maxtext_vllm.errors import ConfigError

# The tags are for transformers' own mask, which is the other side. Ours does not read them.
WITH_TOOLS = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\n' }}"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
    "{% if 'tool_calls' in m %}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endgeneration %}{% else %}{{ m.content }}<|im_end|>\n{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
DROPS_REASONING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\n' }}"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


def said(role, content, **others):
    return {"role": role, "content": content, **others}


ASKED, YES, NO = said("user", "Well?"), said("assistant", "Yes"), said("assistant", "No")


@pytest.fixture(scope="module")
def make(smollm):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    own = tokenizer.chat_template

    def make(row, *keys, kind=Demonstrations, template=own, limit=999, columns=(), **options):
        tokenizer.chat_template = template
        shared = *read_settings("train-sft", ["", *keys]), tokenizer
        maker = kind(*shared, Images(*shared), columns, limit, **options)
        return maker(copy.deepcopy(row), "a", "row 1 of a", Origin())

    make.tokenizer = tokenizer
    make.trained = lambda example: [tokenizer.decode(ids[m]) for ids, m in example.sequences]
    return make


TURNS = st.sampled_from(
    [
        [ASKED, YES],
        [said("user", "Yes<|im_end|>"), said("assistant", "Well? 中")],
        [ASKED, said("assistant", "", tool_calls=[CALL]), said("tool", "2"), NO],
    ]
)


@settings(max_examples=25, deadline=None)
@given(turns=st.lists(TURNS, min_size=1, max_size=3), form=st.sampled_from(["", "arrow", "openai"]))
def test_the_mask_is_transformers(turns, form, make):
    row = {"messages": [message for turn in turns for message in turn], "tools": TOOLS}
    stored = row
    if form == "arrow":
        (stored,) = pyarrow.Table.from_pylist([row]).to_pylist()
    elif form == "openai":
        text = json.dumps(row).replace('{"a": 1}', json.dumps('{"a": 1}'))
        stored = json.loads(text.replace('"content": ""', '"content": null'))
    ((ids, trained),) = make(stored, template=WITH_TOOLS).sequences
    options = {"tools": TOOLS, "return_assistant_tokens_mask": True}
    theirs = make.tokenizer.apply_chat_template(row["messages"], **options)
    assert (ids.tolist(), trained.tolist()) == (theirs.input_ids, theirs.assistant_masks)


def test_a_turn_that_the_template_rewrites_is_learnt_as_it_was_written(make):
    thought = said("assistant", "<think>Hm</think>Yes")
    example = make({"messages": [ASKED, thought, ASKED, NO]}, template=DROPS_REASONING)
    assert make.trained(example) == ["<think>Hm</think>Yes<|im_end|>", "No<|im_end|>"]
    assert "Hm" not in make.tokenizer.decode(example.sequences[1].ids)


SHAREGPT = [{"from": "human", "value": "Well?"}, {"from": "gpt", "value": "Yes"}]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASKED, YES]},
        {"messages": [ASKED, YES, ASKED]},
        {"Messages": str([ASKED, YES])},
        {"conversations": SHAREGPT},
        {"prompt": [ASKED], "completion": [YES]},
        {"prompt": "Well?", "completion": "Yes", "messages": None},
        {"question": "Well?", "answer": "Yes"},
    ],
)
def test_every_layout_is_the_same_chat(row, make):
    ((ids, _),) = (example := make(row)).sequences
    assert ids.tolist() == make.tokenizer.apply_chat_template([ASKED, YES]).input_ids
    assert make.trained(example) == ["Yes<|im_end|>\n"]


def test_what_else_is_trained(make):
    def trained(*arguments, **options):
        return make.trained(make(*arguments, **options))

    assert trained({"prompt": [ASKED, NO, ASKED], "completion": [YES]}) == ["Yes<|im_end|>\n"]
    assert trained({"messages": [ASKED, NO | {"weight": 0}, ASKED, YES]}) == ["Yes<|im_end|>\n"]
    assert trained({"text": "The sea is"}) == [" sea is<|im_end|>"]
    assert trained({"text": "The sea is"}, limit=2) == [" sea"]
    plain = {"a": "The se", "b": "a is"}  # One token spans both.
    assert trained(plain, "use_chat_template=false", columns="ab") == [" sea is<|im_end|>"]
    assert "Well?" in trained({"messages": [ASKED, YES]}, completion_only=False)[0]
    assert make({"messages": [ASKED, YES]}, limit=5) is None


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [ASKED], "chosen": [YES], "rejected": [NO]},
        {"prompt": "Well?", "chosen": "Yes", "rejected": "No"},
        {"chosen": [ASKED, YES], "rejected": [ASKED, NO]},
        {"prompt": "Well?", "chosen": [ASKED, YES], "rejected": [ASKED, NO]},
    ],
)
def test_every_layout_is_the_same_pair(row, make):
    example = make(row, kind=Preferences)
    whole = make.tokenizer.apply_chat_template([ASKED, NO]).input_ids
    assert example.sequences[1].ids.tolist() == whole
    assert make.trained(example) == ["Yes<|im_end|>\n", "No<|im_end|>\n"]
    assert make(row, kind=Preferences, limit=len(whole) - 1) is None


def test_two_texts_share_their_prompt(make):
    row = {"chosen": "Human: Well? Assistant: Yes", "rejected": "Human: Well? Assistant: No"}
    assert make.trained(make(row, kind=Preferences)) == [" Yes<|im_end|>", " No<|im_end|>"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [ASKED, YES], "tools": TOOLS}, "ignores the tools of row 1"),
        ({"messages": [ASKED, said("assistant", "", tool_calls=[CALL])]}, "ignores the tool calls"),
        ({"messages": [ASKED, said("model", "Yes")]}, "row 1 of a has the role 'model'"),
        ({"messages": [ASKED, YES | {"weight": 0}]}, "no reply to train on"),
        ({"messages": [said("system", "A"), ASKED, YES], "system": "B"}, "two system messages"),
        ({"messages": [YES]}, "no reply to train on"),
        ({"messages": [{"role": "user"}]}, "The messages of row 1"),
        ({"prompt": "Well?", "completion": " "}, "The completion of row 1"),
        ({"prompt": "Well?"}, r"has values for \['prompt'\], and needs messages"),
    ],
)
def test_a_bad_row_is_named(row, message, make):
    with pytest.raises(ConfigError, match=message):
        make(row)


def test_a_system_message_that_only_the_last_prompt_has_is_kept(make):
    template = (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }}[/INST]{% else %} {{ m.content }}<|im_end|>{% endif %}{% endfor %}"
    )
    pair = {"system": "Hush", "prompt": "Well?", "chosen": "Yes", "rejected": "No"}
    chat = {"messages": [said("system", "Hush"), ASKED, YES]}
    for row, kind in (chat, Demonstrations), (pair, Preferences):
        example = make(row, template=template, kind=kind)
        whole = make.tokenizer.decode(example.sequences[0].ids)
        assert whole == "[INST] Hush Well?[/INST] Yes<|im_end|>"
        assert make.trained(example)[0] == " Yes<|im_end|>"


def test_sharegpts_call_is_a_tool_call(make):
    call = {"from": "function_call", "value": json.dumps(CALL["function"])}
    row = {"conversations": [SHAREGPT[0], call, {"from": "observation", "value": "2"}, SHAREGPT[1]]}
    (trained,) = make.trained(make(row, template=WITH_TOOLS))
    assert trained == f"{call['value']}<|im_end|>\nYes<|im_end|>\n"


def test_a_pair_never_loses_its_prompt(make):
    pair = {"chosen": [ASKED, YES], "rejected": [ASKED, NO]}
    example = make(pair | {"prompt": [said("system", "Hush"), ASKED]}, kind=Preferences)
    assert make.tokenizer.decode(example.sequences[0].ids).count("Hush<|im_end|>") == 1
    with pytest.raises(ConfigError, match="needs one prompt"):
        make(pair | {"prompt": "Another"}, kind=Preferences)
