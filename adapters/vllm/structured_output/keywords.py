"""The keywords of JSON Schema that each grammar library is known to enforce.

xgrammar passes over what it does not know, so anything that is not listed here is refused.
`tests/adapters/vllm/structured_output/test_schemas.py` holds both lists to jsonschema's verdicts.
"""

from collections.abc import Iterable
from typing import Any, NoReturn

import jsonschema

from maxtext_vllm.adapters.vllm.structured_output.schemas import (
    COMBINATORS,
    GrammarError,
    map_children,
    nodes,
)

_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_LENGTHS = {"minLength", "maxLength"}
_ARRAY = {"items", "prefixItems", "minItems", "maxItems"}
_OBJECT = {"properties", "required", "additionalProperties", "minProperties", "maxProperties"}

# In any combination. Where llguidance cannot merge two of them, it says so.
_LLGUIDANCE = {
    *("$defs", "type", "const", "enum", "format", "pattern", "multipleOf", "patternProperties"),
    *COMBINATORS,
    *_BOUNDS,
    *_LENGTHS,
    *_ARRAY,
    *_OBJECT,
}
# For each type, the sets of keywords that xgrammar enforces together.
_XGRAMMAR: dict[str, list[set[str]]] = {
    "array": [_ARRAY],
    "integer": [_BOUNDS],
    "number": [_BOUNDS],
    "object": [_OBJECT, {"propertyNames", "additionalProperties"}],
    "string": [_LENGTHS, {"format"}, {"pattern"}],
}
_OF_TYPE = {
    "array": _ARRAY,
    "integer": {*_BOUNDS, "multipleOf"},
    "number": {*_BOUNDS, "multipleOf"},
    "object": {*_OBJECT, "patternProperties", "propertyNames"},
    "string": {*_LENGTHS, "format", "pattern"},
}
_TYPED = set().union(*_OF_TYPE.values())


def check_for_llguidance(schema: dict[str, Any]) -> None:
    for node in nodes(schema):
        if unknown := node.keys() - _LLGUIDANCE:
            _refuse(unknown)
        negative = node.get("maximum", 0) < 0 or node.get("exclusiveMaximum", 1) <= 0
        if negative and "multipleOf" in node:
            _refuse(["multipleOf"], "for negative numbers")


def with_lengths_as_patterns(schema: Any) -> Any:
    """Returns the schema with each string's length bounds written as a pattern.

    xgrammar's string of a bounded length may hold raw control characters, which is not JSON.
    """
    if isinstance(schema, bool):
        return schema
    node = map_children(schema, with_lengths_as_patterns)
    if node.keys() & _LENGTHS:
        node["pattern"] = f"^.{{{node.pop('minLength', 0)},{node.pop('maxLength', '')}}}$"
    return node


def check_for_xgrammar(schema: dict[str, Any]) -> None:
    """Raises unless xgrammar enforces every keyword of the schema.

    It takes `oneOf` for `anyOf`, which leaves the difference to the answer's last check.
    """
    for node in nodes(schema):
        keywords = node.keys() - {"$defs"}
        if unknown := keywords - _TYPED - COMBINATORS - {"type", "const", "enum"}:
            _refuse(unknown)
        if keywords & COMBINATORS:
            if len(keywords) > 1 or len(node.get("allOf", ())) > 1:
                _refuse(keywords)
        elif keywords & {"const", "enum"}:
            _check_listed_values(node, keywords)
        else:
            _check_typed(node, keywords - {"type"})


def _check_listed_values(node: dict[str, Any], keywords: set[str]) -> None:
    """Raises unless a `const` or an `enum` has only a `type` beside it, which its values meet.

    The values are all that xgrammar looks at.
    """
    if keywords - {"type"} not in ({"const"}, {"enum"}):
        _refuse(keywords)
    validator = jsonschema.Draft202012Validator(node)
    if not all(map(validator.is_valid, node["enum"] if "enum" in node else [node["const"]])):
        _refuse(keywords)


def _check_typed(node: dict[str, Any], keywords: set[str]) -> None:
    types = node.get("type", [])
    if keywords and not types:
        _refuse(keywords, "with no type")
    for name in types if isinstance(types, list) else [types]:
        own = keywords & _OF_TYPE.get(name, set())
        if own and not any(own <= together for together in _XGRAMMAR[name]):
            _refuse(own)
    if node.get("format") == "regex":
        _refuse(["format"], "with the value 'regex'")
    if not set(node.get("required", ())) <= node.get("properties", {}).keys():
        _refuse(["required"], "for a name that is not among the properties")


def _refuse(keywords: Iterable[str], how: str = "") -> NoReturn:
    raise GrammarError(f"{' with '.join(sorted(keywords))} is not supported {how}".strip())
