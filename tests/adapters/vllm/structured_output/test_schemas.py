"""Our grammars, against jsonschema, `re` and xgrammar's reading of a structural tag."""

import enum
import json
import re
import typing

import jsonschema
import psutil
import pydantic
import pytest
from vllm.entrypoints.openai.chat_completion.protocol import (
    ChatCompletionNamedToolChoiceParam,
    ChatCompletionRequest,
    ChatCompletionToolsParam,
)
from vllm.tool_parsers import ToolParserManager
from vllm.tool_parsers.structural_tag_registry import get_model_structural_tag

from maxtext_vllm.adapters.vllm.structured_output import checked_grammar, tag_answers, tags
from maxtext_vllm.adapters.vllm.structured_output.answers import check_answer
from maxtext_vllm.adapters.vllm.structured_output.schemas import GrammarError, normalize
from maxtext_vllm.compat.vllm.front_end import tool_calls
from tests.helpers.grammars import END, Grammars
from tests.helpers.models import slow_unless
from tests.helpers.schemas import PYDANTIC_FIELDS, pydantic_schema, random_schema

INTEGER = {"type": "integer"}
A_AND_B = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}}
DEFINED = {"$defs": {"n": INTEGER}}
WORST = r"(\w{1,20}\s?){1,100}"


@pytest.fixture(scope="module")
def auto(smollm):
    grammars = Grammars(smollm)
    yield grammars
    grammars.manager.clear_backend()


@pytest.fixture(scope="module")
def xgrammar(smollm):
    grammars = Grammars(smollm, backend="xgrammar")
    yield grammars
    grammars.manager.clear_backend()


@pytest.fixture
def no_last_check(monkeypatch):
    """So that it is the grammar that is tested."""
    monkeypatch.setattr(checked_grammar, "check_answer", lambda text, schema: None)


def answers(grammars, count=6, **constraint):
    found = [grammars.walk(seed, **constraint) for seed in range(count)]
    return [text for text in found if text is not None]


def assert_valid(texts, schema):
    validator = jsonschema.validators.validator_for(schema)(schema)
    for text in texts:
        validator.validate(json.loads(text))


@pytest.mark.parametrize(
    ("backend", "count", "least"), [("auto", 220, 330), ("xgrammar", 120, 120)]
)
def test_the_listed_keywords_are_enforced(backend, count, least, request, no_last_check):
    grammars = request.getfixturevalue(backend)
    finished = 0
    for seed in range(count):
        if "oneOf" in str(schema := random_schema(seed)):  # That takes the last check.
            continue
        try:
            texts = answers(grammars, 3, json=schema)
        except GrammarError as error:
            assert re.search("cannot be enforced|xgrammar refuses", str(error)), schema
            continue
        assert_valid(texts, schema)
        finished += len(texts)
    assert finished > least


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "required": ["a"]},
        A_AND_B | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        DEFINED | {"$ref": "#/$defs/n", "minimum": 50, "maximum": 60},
        {"allOf": [INTEGER], "minimum": 50, "maximum": 60},
        {"anyOf": [INTEGER, {"type": "null"}], "minimum": 50, "maximum": 60},
        {"properties": {"a": INTEGER, "b": {"$ref": "#/properties/a"}}, "required": ["b"]},
        A_AND_B | {"x-guidance": {"lenient": True}, "unevaluatedProperties": False},
        {"type": "array", "items": INTEGER, "uniqueItems": False, "maxItems": 2},
        {
            "$schema": "http://json-schema.org/draft-04/schema#",
            "type": "array",
            "items": [INTEGER | {"minimum": 1, "exclusiveMinimum": True, "maximum": 2}],
            "additionalItems": False,
            "minItems": 1,
        },
    ],
    ids=json.dumps,
)
def test_keywords_beside_each_other(auto, schema, no_last_check):
    texts = answers(auto, json=schema)
    assert texts
    assert_valid(texts, schema)


@pytest.mark.parametrize("name", PYDANTIC_FIELDS)
def test_pydantics_models_are_served(auto, name):
    schema = pydantic_schema(PYDANTIC_FIELDS[name])
    texts = answers(auto, 4, length=400, json=schema)
    assert texts
    assert_valid(texts, schema)
    assert all(json.loads(text).keys() == {"value"} for text in texts)


@pytest.mark.parametrize(
    ("schema", "word"),
    [
        ({"not": {"type": "null"}}, "not is not supported"),
        ({"if": INTEGER, "then": {"minimum": 3}}, "if is not supported"),
        (A_AND_B | {"dependentRequired": {"a": ["b"]}}, "dependentRequired"),
        (pydantic_schema(set[str]), "uniqueItems"),
        (INTEGER | {"multipleOf": 7, "maximum": -1}, "multipleOf"),
        ({"type": "string", "format": "regex"}, "format"),
        ({"$ref": "#"}, r"\$ref"),
        ({"anyOf": [{"$ref": "#"}, INTEGER]}, r"\$ref"),
        ({"$ref": "other.json"}, r"\$ref"),
        ({"properties": []}, "malformed"),
        ("[1]", "malformed"),
        ("false", "no answer"),
    ],
    ids=lambda value: json.dumps(value)[:40],
)
def test_what_is_not_enforced_is_refused_by_name(auto, schema, word):
    with pytest.raises(GrammarError, match=word):
        auto.start(json=schema)


def test_an_answer_that_meets_two_branches_of_one_of_is_refused(auto):
    schema = A_AND_B | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}
    assert auto.accepts('{"a": 1}', json=schema)
    assert not auto.accepts('{"a": 1, "b": 2}', json=schema)
    assert "oneOf" in auto.request.stop_reason


def test_the_last_check_is_decimal_and_bounded():
    check_answer(b"19.99", {"multipleOf": 0.01})
    with pytest.raises(GrammarError, match="multipleOf"):
        check_answer(b"19.995", {"multipleOf": 0.01})
    with pytest.raises(GrammarError, match="minProperties"):
        check_answer(b'{"a": 1, "a": 2}', {"minProperties": 2})
    doubling = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)}
    with pytest.raises(GrammarError, match="costly"):
        check_answer(b"1", normalize({"$defs": doubling | {"d40": {}}, "$ref": "#/$defs/d0"}))


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\w{3}/\d\s[^a]"}, None),
        ({"regex": r"^(ab|c)+$"}, None),
        ({"regex": ""}, None),
        ({"regex": r"[\w-.]{2}"}, r"[\w\-.]{2}"),
        ({"choice": ["a", "ab", 'é"\n\\', "\x7f", ""]}, r'a|ab|é"\n\\|\x7f|'),
        ({"choice": [f"n{n}" for n in range(5000)]}, r"n\d+"),
        ({"grammar": 'root ::= "a" x\nx ::= [0-9] | "(" x ")"'}, r"a\(*\d\)*"),
        ({"grammar": 'root ::= [ab]+ "a" "b" root?'}, r"[ab]+ab"),
        ({"grammar": 'root ::= x "b"\nx ::= "a" x | "a" (= "b")'}, r"a+b"),
        ({"grammar": 'start: "a" NUMBER\nNUMBER: /[0-9]{2}/'}, r"a\d\d"),
        ({"grammar": 'start: "a" <|im_start|>'}, r"a<\|im_start\|>"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_other_constraints(auto, constraint, pattern):
    texts = answers(auto, **constraint)
    assert texts
    for text in texts:
        assert re.fullmatch(pattern or constraint["regex"], text, re.ASCII), text


def test_every_way_to_spell_a_text_is_allowed_and_only_stop_tokens_end_it(auto):
    period, letter = (auto.tokens.index(text) for text in (b".", b"a"))
    grammar = auto.start((END, period), regex=r"about.?")
    assert letter in auto.allowed(grammar)
    assert grammar.accept_tokens("r", [auto.tokens.index(b"about")])
    assert {END, period} <= set(auto.allowed(grammar))
    assert not {0, 1, END, period} & set(auto.allowed(auto.start((END, period), regex=".+")))


@pytest.mark.parametrize("backend", ["auto", "xgrammar"])
@pytest.mark.parametrize(
    "constraint",
    [
        {"regex": WORST},
        {"grammar": "root ::= root"},
        {"grammar": 'root ::= "a" x\nx ::= x'},
    ],
    ids=str,
)
def test_a_grammar_that_cannot_be_followed_never_ends_as_an_answer(backend, constraint, request):
    grammars = request.getfixturevalue(backend)
    with pytest.raises(GrammarError, match=r"costly|dead end|a token"):
        grammar = grammars.start(**constraint)
        for _ in range(100):
            if not len(allowed := grammars.allowed(grammar)):
                raise GrammarError(grammars.request.stop_reason or "dead end")
            longest = max(allowed, key=lambda token: len(grammars.tokens[token]) * (token != END))
            assert longest != END
            grammar.accept_tokens("r", [int(longest)])


def test_a_compile_past_its_budget_is_stopped_and_the_next_works(xgrammar):
    wide = {"type": "object", "properties": {f"p{n}": {} for n in range(300)}, "minProperties": 100}
    with pytest.raises(GrammarError, match="s to compile"):
        xgrammar.start(json=wide)
    assert xgrammar.accepts("12", json=INTEGER)


def tool_tag(model, choice, parameters):
    functions = [{"name": name, "strict": True, "parameters": parameters} for name in ("f", "fg")]
    tools = [ChatCompletionToolsParam(function=function) for function in functions]
    if choice == "named":
        choice = ChatCompletionNamedToolChoiceParam(function={"name": "f"})
    return get_model_structural_tag(model, tools, choice, False).model_dump_json()


@pytest.mark.parametrize("choice", ["auto", "required", "named"])
@pytest.mark.parametrize("model", ["hermes", "llama", "qwen_3", "deepseek_v3_1", "kimi"])
def test_a_tool_parsers_tag_means_in_llguidance_what_it_does_in_xgrammar(
    auto, xgrammar, model, choice
):
    parameters = pydantic_schema(bool)
    tag = {"structural_tag": tool_tag(model, choice, parameters)}
    required = tool_tag(model, "required", parameters)
    calls = answers(xgrammar, 4, length=600, structural_tag=required)
    texts = calls + answers(xgrammar, 2, length=600, **tag) + answers(auto, 4, length=600, **tag)
    assert calls and auto.backend == "guidance"
    call = min(calls, key=len)
    texts += [f"Well. {call}", call * 2, call[:-1], call[:30] + "x", "Hello <think>", ""]
    for text in texts:
        assert auto.accepts(text, **tag) == xgrammar.accepts(text, **tag), text


def test_a_tool_call_gets_the_keywords_that_xgrammar_lacks(auto):
    parameters = pydantic_schema(PYDANTIC_FIELDS["multiple_of"])
    tag = {"structural_tag": tool_tag("hermes", "required", parameters)}
    call = '<tool_call>{"name": "f", "arguments": {"value": %d}}</tool_call>'
    assert auto.accepts(call % 14, **tag)
    assert not auto.accepts(call % 15, **tag)


def test_a_tool_calls_arguments_get_the_last_check(auto):
    parameters = A_AND_B | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}
    tag = {"structural_tag": tool_tag("hermes", "required", parameters)}
    call = '<tool_call>{"name": "f", "arguments": %s}</tool_call>'
    assert auto.accepts(call % '{"a": 1}', **tag)
    assert not auto.accepts(call % '{"a": 1, "b": 1}' + call % '{"a": 1}', **tag)


def test_tool_calls_in_xml_go_to_xgrammar_with_its_list(auto):
    call = "<tool_call>\n<function=f>\n<parameter=value>\ntrue\n</parameter>\n</function>\n"
    tag = tool_tag("qwen_3_5", "required", pydantic_schema(bool))
    assert auto.accepts(call + "</tool_call>", structural_tag=tag)
    assert auto.backend == "xgrammar"
    union = pydantic_schema(PYDANTIC_FIELDS["discriminated union"])
    auto.start(structural_tag=tool_tag("qwen_3_5", "required", union))
    with pytest.raises(GrammarError, match="uniqueItems"):
        auto.start(structural_tag=tool_tag("qwen_3_5", "required", pydantic_schema(set[int])))


def xml_call(*values):
    parameters = "".join(f"<parameter=v>\n{value}\n</parameter>\n" for value in values)
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


def with_v(schema, **more):
    return {"type": "object", "properties": {"v": schema}, "required": ["v"], **more}


@pytest.mark.parametrize(
    ("parameters", "good", "bad"),
    [
        (with_v({"type": "string", "minLength": 3}), ["abc"], ["a"]),
        (with_v(INTEGER, additionalProperties=True), [1], [1, "abc"]),
        (with_v({"type": "array", "items": {"type": "string", "maxLength": 2}}), [[]], ['["\t"]']),
        (with_v({"oneOf": [INTEGER, INTEGER | {"minimum": 5}]}), [4], [5]),
    ],
    ids=["minLength", "given twice", "no JSON", "oneOf"],
)
def test_a_tool_call_in_xml_gets_the_last_check(auto, parameters, good, bad):
    tag = {"structural_tag": tool_tag("qwen_3_coder", "required", parameters)}
    assert auto.accepts(f"{xml_call(*good)} and {xml_call(*good)}", **tag)
    assert not auto.accepts(xml_call(*bad), **tag)
    assert not auto.accepts(xml_call(*good) + xml_call(*bad) + xml_call(*good), **tag)


class Point(pydantic.BaseModel):
    x: int


XML_CALLS = {
    ("qwen_3_coder", "qwen3_coder"): xml_call("%s").replace("=v>", "=value>"),
    (
        "glm_4_7",
        "glm47",
    ): "<tool_call>f<arg_key>value</arg_key><arg_value>%s</arg_value></tool_call>",
    ("minimax", "minimax_m2"): (
        '\n<minimax:tool_call>\n<invoke name="f">\n<parameter name="value">%s</parameter>\n'
        "</invoke>\n</minimax:tool_call>"
    ),
}


@pytest.mark.parametrize(("model", "parser"), XML_CALLS)
def test_the_client_gets_an_xml_calls_arguments_in_their_schemas_types(auto, model, parser):
    tool_calls.enforce_schemas()
    for kind, text, value in [
        (Point, '{"x": 1}', {"x": 1}),
        (Point | None, '{"x": 1}', {"x": 1}),
        (enum.IntEnum("Level", "low high"), "2", 2),
        (typing.Literal[7], "7", 7),
        (str, "7", "7"),
    ]:
        schema = pydantic_schema(kind)
        tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
        request = ChatCompletionRequest(messages=[], tools=tools)
        call = XML_CALLS[model, parser] % text
        assert auto.accepts(call, structural_tag=tool_tag(model, "required", schema)), kind
        reader = ToolParserManager.get_tool_parser(parser)(auto.manager.tokenizer, request.tools)
        (parsed,) = reader.extract_tool_calls(call, request).tool_calls
        assert json.loads(parsed.function.arguments) == {"value": value}


@pytest.mark.parametrize("model", ["harmony", "deepseek_r1"])
def test_the_last_check_passes_what_the_grammar_rightly_allows(xgrammar, model):
    tag = tool_tag(model, "required", with_v({"enum": [1, "a"]}))
    assert answers(xgrammar, 4, length=600, structural_tag=tag)


def test_the_last_check_does_not_try_every_tool_at_every_character(monkeypatch):
    tag = tags.parse(tool_tag("qwen_3_coder", "auto", with_v(INTEGER)))
    tried = []
    after = tag_answers._Reader._after

    def counting(reader, mark, starts):
        tried.extend(starts)
        return after(reader, mark, starts)

    monkeypatch.setattr(tag_answers._Reader, "_after", counting)
    tag_answers.check_tagged_answer(["prose " * 1000 + xml_call(1)], tag)
    assert 0 < len(tried) < 20


def test_arguments_that_cannot_be_checked_are_refused(auto):
    with pytest.raises(GrammarError, match="deepseek_xml"):
        auto.start(structural_tag=tool_tag("deepseek_v3_2", "required", with_v(INTEGER)))


@pytest.mark.slow
def test_a_compile_in_outlines_is_stopped_at_its_budget(smollm):
    grammars = Grammars(smollm, backend="outlines")
    costly = "[ab]*a[ab]{22}"
    for constraint in {"regex": costly}, {"json": with_v({"type": "string", "pattern": costly})}:
        with pytest.raises(GrammarError, match="s to compile"):
            grammars.start(**constraint)
    assert not psutil.Process(grammars.manager._trial._process.pid).children()
    assert grammars.accepts("ab", regex="a+b")
    assert grammars.accepts('{"v":1}', json=with_v(INTEGER))
    grammars.manager.clear_backend()


@pytest.mark.parametrize("backend", ["guidance", slow_unless(False, "xgrammar")])
def test_a_server_without_whitespace(smollm, backend):
    grammars = Grammars(smollm, backend=backend, disable_any_whitespace=True)
    assert grammars.accepts('{"a":1}', json=A_AND_B)
    assert not grammars.accepts('{ "a":1}', json=A_AND_B)
    grammars.manager.clear_backend()
