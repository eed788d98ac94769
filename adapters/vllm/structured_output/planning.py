"""Chooses the library that enforces a request's constraint, and writes the grammar for it.

llguidance comes first, since it counts its own work and stops at a limit. xgrammar takes what
llguidance has no words for, and EBNF: llguidance splits a text into the longest lexemes before it
parses, which can lose some of an EBNF grammar's sentences.
"""

import copy
import dataclasses
import functools
import json
import re
from typing import Any

import llguidance
import llguidance.gbnf_to_lark
import xgrammar
from jsonschema.exceptions import UnknownType
from vllm.config import StructuredOutputsConfig
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.structured_output.backend_guidance import process_for_additional_properties
from vllm.v1.structured_output.backend_types import StructuredOutputOptions as Kind
from vllm.v1.structured_output.request import get_structured_output_key
from vllm.v1.structured_output.utils import choice_as_grammar, grammar_is_likely_lark

from maxtext_vllm.adapters.vllm.structured_output import keywords, schemas, tag_answers, tags
from maxtext_vllm.adapters.vllm.structured_output.schemas import GrammarError

LIMITS = llguidance.LLParserLimits(verbose_errors=False)
WHOLE_ANSWER = ""

# Forcing would allow one way to spell each fixed text, which allowed_token_ids may rule out.
_LARK_OPTIONS = '%llguidance {"no_forcing": true}'
_MAX_MESSAGE = 300


@dataclasses.dataclass(frozen=True)
class Plan:
    """The library that enforces a constraint, and the grammar that it is given.

    `schemas` are what a finished answer is checked against: whole, or by named captures. For
    xgrammar, `syntax` names the method that compiles `grammar`, and the answer to a structural
    `tag` is checked against that.
    """

    backend: str
    grammar: str = ""
    syntax: str = "lark"
    schemas: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    special_tokens_as_text: bool = False
    special_tokens_by_name: bool = False
    tag: tags.Format | None = None


@dataclasses.dataclass(frozen=True)
class _Options:
    backend: str
    compact: bool
    no_additional_properties: bool


def plan_for(params: StructuredOutputsParams, config: StructuredOutputsConfig) -> Plan:
    options = _Options(
        config.backend, config.disable_any_whitespace, config.disable_additional_properties
    )
    result = _plan_or_reason(*get_structured_output_key(params), options)
    if isinstance(result, str):
        raise GrammarError(result)
    return result


@functools.lru_cache(maxsize=64)
def _plan_or_reason(kind: Kind, text: str, options: _Options) -> Plan | str:
    """Returns a plan, or why there is none. A refusal is cached too, since clients retry."""
    planners = {"guidance": _for_llguidance, "xgrammar": _for_xgrammar}
    if kind is Kind.GRAMMAR and not grammar_is_likely_lark(text):
        planners = dict(reversed(planners.items()))
    reasons = []
    try:
        if kind is Kind.JSON_OBJECT:
            kind = Kind.JSON
            text = '{"type": "object"}'
        given = _parsed(kind, text, options)
    except GrammarError as error:
        return str(error)
    if options.backend not in ("auto", *planners):  # The caller has vLLM check it for that one.
        return Plan(options.backend, schemas={WHOLE_ANSWER: given} if kind is Kind.JSON else {})
    for name, planner in planners.items():
        if options.backend in ("auto", name):
            try:
                return planner(kind, given, options)
            except (RuntimeError, TypeError, ValueError, UnknownType) as error:
                reasons.append(summary(str(error)))
    because = "; and ".join(dict.fromkeys(reasons))
    return f"The {kind.name.lower()} constraint cannot be enforced: {because}. Simplify it."


def summary(message: str) -> str:
    """Returns a library's error message without its time stamp, source line and dumps."""
    message = re.sub(r"^\[[\d:]+\] \S+: |<non-verbose/>", "", message)
    return " ".join(message.split())[:_MAX_MESSAGE].rstrip(".")


def _parsed(kind: Kind, text: str, options: _Options) -> Any:
    def normalized(schema: Any) -> dict[str, Any]:
        if options.no_additional_properties and isinstance(schema, dict):
            schema = process_for_additional_properties(schema)
        return schemas.normalize(schema)

    if kind is Kind.STRUCTURAL_TAG:
        tag = tags.parse(text)
        for part in tags.schema_formats(tag):
            part["json_schema"] = normalized(part["json_schema"])
        return tag
    if kind not in (Kind.JSON, Kind.CHOICE):
        return text
    try:
        values = json.loads(text)
    except ValueError as error:
        raise GrammarError(f"The schema is not valid JSON: {error}.") from None
    return normalized(values) if kind is Kind.JSON else values


def _for_llguidance(kind: Kind, given: Any, options: _Options) -> Plan:
    plan = Plan("guidance", special_tokens_as_text=kind is Kind.STRUCTURAL_TAG)
    if kind is Kind.JSON:
        plan.schemas[WHOLE_ANSWER] = given
        lark = f"start: {_json_expression(given, options)}"
    elif kind is Kind.STRUCTURAL_TAG:
        lark = _tag_as_lark(given, plan.schemas, options)
    elif kind is Kind.CHOICE:
        lark = f"start: CHOICE\nCHOICE: {' | '.join(map(tags.literal, given))}"
    elif kind is Kind.REGEX:  # \d, \w and \s are ASCII, as in xgrammar.
        lark = f"start: /{llguidance.regex_to_lark(given, 'dws')}/" if given else 'start: ""'
    else:
        is_lark = grammar_is_likely_lark(given)
        lark = given if is_lark else _gbnf_as_lark(given)
        plan = Plan("guidance", special_tokens_by_name=is_lark and bool(re.search(r"<\S+>", lark)))
    grammar = llguidance.LLMatcher.grammar_from_lark(f"{lark}\n{_LARK_OPTIONS}\n")
    _validate(grammar)
    return dataclasses.replace(plan, grammar=grammar)


def _gbnf_as_lark(grammar: str) -> str:
    try:
        return str(llguidance.gbnf_to_lark.gbnf_to_lark(grammar))
    except Exception as error:  # It raises no narrower kind.
        raise GrammarError(str(error)) from None


def _validate(grammar: str) -> None:
    if error := llguidance.LLMatcher.validate_grammar(grammar, limits=LIMITS):
        raise GrammarError(re.sub(r"^at \d+\(\d+\): |\n +\d+ \| .*", "", error, flags=re.DOTALL))


def _json_expression(schema: dict[str, Any], options: _Options) -> str:
    """Returns the schema as an expression of llguidance's Lark.

    `oneOf` is generated as `anyOf`. An answer that meets two branches fails its last check.
    """
    keywords.check_for_llguidance(schema)
    settings = {"whitespace_flexible": not options.compact, "coerce_one_of": True}
    return f"%json {json.dumps(schemas.closed(schema) | {'x-guidance': settings})}"


def _tag_as_lark(tag: tags.Format, captured: dict[str, Any], options: _Options) -> str:
    names: dict[str, str] = {}

    def json_rule(schema: dict[str, Any]) -> str:
        name = names.setdefault(_json_expression(schema, options), f"json_{len(names)}")
        captured[name] = schema
        return name

    writer = tags.LarkWriter(json_rule)
    start = writer.expression(tag)
    json_rules = [f"{name}[capture]: {expression}" for expression, name in names.items()]
    return "\n".join([f"start: {start}", *writer.rules, *json_rules])


def _for_xgrammar(kind: Kind, given: Any, options: _Options) -> Plan:
    """Returns a plan for xgrammar, without compiling the grammar.

    Only the syntax is checked here. Compiling can take long, and has a process to itself.
    """
    if kind is Kind.JSON:
        schema = schemas.closed(given)
        keywords.check_for_xgrammar(schema)
        text = json.dumps(keywords.with_lengths_as_patterns(schema))
        return Plan("xgrammar", text, "json_schema", {WHOLE_ANSWER: given})
    if kind is Kind.STRUCTURAL_TAG:
        tag_answers.require_readable(given)
        as_given = copy.deepcopy(given)
        for part in tags.schema_formats(given):
            part["json_schema"] = schemas.closed(part["json_schema"])
            keywords.check_for_xgrammar(part["json_schema"])
            if part.get("style") == "json":
                part["json_schema"] = keywords.with_lengths_as_patterns(part["json_schema"])
        text = json.dumps({"type": "structural_tag", "format": given})
        return Plan("xgrammar", text, "structural_tag", special_tokens_as_text=True, tag=as_given)
    if kind is Kind.CHOICE:
        return Plan("xgrammar", choice_as_grammar(given), "grammar")
    if kind is Kind.REGEX:
        xgrammar.Grammar.from_regex(given)
        return Plan("xgrammar", given, "regex")
    if grammar_is_likely_lark(given):
        xgrammar.Grammar.from_lark(given)
        return Plan("xgrammar", given, "lark", special_tokens_as_text=True)
    xgrammar.Grammar.from_ebnf(given)
    return Plan("xgrammar", given, "grammar")
