"""Reads a tool call's arguments from XML, as vLLM's parsers do.

A value in XML is bare text, so a parser asks the schema whether `7` is a number. It looks at
`type`, `enum` and branches. `typed_properties` can go when it also follows `$ref` and `const`.
"""

import contextlib
import re
from typing import Any

import referencing
import referencing.exceptions
import referencing.jsonschema
from vllm.tool_parsers.utils import coerce_to_schema_type, extract_types_from_schema

_END_OF_VALUE = r"(?:<\s*/\s*parameter\s*>|(?=<\s*parameter[\s=]))"
# For each of xgrammar's styles, one parameter's name and value, cut as vLLM's parser cuts them.
STYLES = {
    "qwen_xml": re.compile(rf"(?s)\s*<parameter=([^>]*)>\n?(.*?)\n?{_END_OF_VALUE}"),
    "minimax_xml": re.compile(rf'(?s)\s*<parameter name="([^"]*)">(.*?){_END_OF_VALUE}'),
    "glm_xml": re.compile(r"(?s)\s*<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"),
}
_BRANCHES = ("allOf", "anyOf", "oneOf")
_IMPLIED_TYPES = {"properties": "object", "items": "array", "prefixItems": "array"}


def read_arguments(
    text: str, start: int, style: str, schema: dict[str, Any]
) -> tuple[dict[str, Any], int]:
    """Returns the arguments that the client will get, and where in `text` they end."""
    properties = typed_properties(schema)
    arguments = {}
    end = start
    while found := STYLES[style].match(text, end):
        name, value = found.groups()
        if isinstance(properties.get(name), dict):
            value = coerce_to_schema_type(value, extract_types_from_schema(properties[name]))
        arguments[name] = value
        end = found.end()
    return arguments, end


def typed_properties(parameters: dict[str, Any]) -> dict[str, Any]:
    """Returns a tool's parameters, each with all its types where vLLM looks for them."""
    resource = referencing.jsonschema.DRAFT202012.create_resource(parameters)
    resolver = referencing.Registry().resolver_with_root(resource)  # Empty: nothing is fetched.

    def alternatives(schema: Any) -> list[dict[str, Any]]:
        """Returns the schema, and all that its references and branches lead to."""
        found: dict[int, dict[str, Any]] = {}
        left = [schema]
        while left:
            if isinstance(node := left.pop(), dict) and id(node) not in found:
                found[id(node)] = node
                left += [branch for keyword in _BRANCHES for branch in node.get(keyword, ())]
                with contextlib.suppress(KeyError, referencing.exceptions.Unresolvable):
                    left.append(resolver.lookup(node["$ref"]).contents)
        return list(found.values())

    def typed(schema: Any) -> Any:
        types = [each for each in map(_own_types, alternatives(schema)) if each]
        return schema | {"anyOf": types} if types else schema

    nodes = reversed(alternatives(parameters))
    return {
        name: typed(each) for node in nodes for name, each in node.get("properties", {}).items()
    }


def _own_types(node: dict[str, Any]) -> dict[str, Any]:
    if "const" in node:
        return {"enum": [node["const"]]}
    if stated := {keyword: value for keyword, value in node.items() if keyword in ("type", "enum")}:
        return stated
    implied = [name for keyword, name in _IMPLIED_TYPES.items() if keyword in node]
    return {"type": implied} if implied else {}
