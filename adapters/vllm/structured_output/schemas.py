"""A JSON schema in one plain form, so that what it demands can be compared with a back end's list.

The form is draft 2020-12 with nothing but assertions. Every reference is to the root's `$defs`.
"""

import graphlib
from collections.abc import Callable, Iterator
from typing import Any

import jsonschema
import referencing
import referencing.exceptions
import referencing.jsonschema

type Schema = dict[str, Any] | bool

_DRAFTS = (
    jsonschema.Draft4Validator,
    jsonschema.Draft7Validator,
    jsonschema.Draft201909Validator,
    jsonschema.Draft202012Validator,
)
# By the standard, any other keyword is a remark that no answer can break.
_ASSERTIONS = {keyword for draft in _DRAFTS for keyword in draft.VALIDATORS}
_STANDARD_FORMATS = """
    date date-time duration email hostname ipv4 ipv6 json-pointer regex relative-json-pointer time
    uri uri-reference uri-template uuid
""".split()
_ASCII_FORMATS = {
    "idn-email": "email",
    "idn-hostname": "hostname",
    "iri": "uri",
    "iri-reference": "uri-reference",
}
_VERSIONED_UUIDS = {  # pydantic's.
    f"uuid{n}": f"^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{n}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
    for n in range(1, 9)
}
_ONE = ("additionalProperties", "items", "propertyNames")
_NAMED = ("$defs", "patternProperties", "properties")
_BRANCHES = ("allOf", "anyOf", "oneOf")
COMBINATORS = frozenset({"$ref", *_BRANCHES})


class GrammarError(ValueError):
    """The request's constraint cannot be enforced. The message is for its client."""


def normalize(schema: Any) -> dict[str, Any]:
    try:
        return _Normalizer(schema).result()
    except (AttributeError, TypeError, RecursionError) as error:
        raise GrammarError(f"The JSON schema is malformed: {error}") from None


class _Normalizer:
    def __init__(self, root: Any) -> None:
        self._names: dict[int, str] = {}
        self._pending: list[Any] = []
        self._root = root
        self._draft = referencing.jsonschema.DRAFT202012

    def result(self) -> dict[str, Any]:
        # This registry is empty, so nothing is ever fetched.
        resolver = referencing.Registry().resolver_with_root(self._resource(self._root))
        root = self._visit(self._root, resolver)
        definitions = {}
        for target in self._pending:  # It grows meanwhile.
            name = self._names[id(target.contents)]
            definitions[name] = self._visit(target.contents, target.resolver)
        _refuse_endless_references(definitions)
        if root is False:
            raise GrammarError("The schema is false, which allows no answer.")
        root = {} if root is True else root
        return root | {"$defs": definitions} if definitions else root

    def _resource(self, schema: Any) -> referencing.Resource[Any]:
        return self._draft.create_resource(schema)

    def _visit(self, schema: Any, resolver: Any) -> Schema:
        if isinstance(schema, bool):
            return schema
        node = _modernized({key: value for key, value in schema.items() if key in _ASSERTIONS})
        resolver = resolver.in_subresource(self._resource(schema))
        if "$ref" in node:
            node["$ref"] = self._reference(node["$ref"], resolver)
        return map_children(node, lambda child: self._visit(child, resolver))

    def _reference(self, reference: str, resolver: Any) -> str:
        try:
            target = resolver.lookup(reference)
        except (referencing.exceptions.Unresolvable, ValueError):
            raise GrammarError(
                f"$ref {reference!r} is not within the schema. Put its target in $defs."
            ) from None
        if id(target.contents) not in self._names:
            self._names[id(target.contents)] = f"d{len(self._names)}"
            self._pending.append(target)
        return f"#/$defs/{self._names[id(target.contents)]}"


def _modernized(node: dict[str, Any]) -> dict[str, Any]:
    """Rewrites older drafts' forms, and drops the keywords that demand nothing."""
    rest = node.pop("additionalItems", None)
    if isinstance(node.get("items"), list):
        node["prefixItems"] = node.pop("items")
        if rest is not None:
            node["items"] = rest
    for bound, exclusive in ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    for keyword, plain in (
        ("unevaluatedProperties", "additionalProperties"),
        ("unevaluatedItems", "items"),
    ):
        if keyword in node and COMBINATORS.isdisjoint(node):
            node.setdefault(plain, node.pop(keyword))
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    if node.get("propertyNames") in (True, {}, {"type": "string"}):
        del node["propertyNames"]
    name = node.pop("format", None)
    name = _ASCII_FORMATS.get(name, name)
    if name in _STANDARD_FORMATS:
        node["format"] = name
    elif name in _VERSIONED_UUIDS:
        node.setdefault("pattern", _VERSIONED_UUIDS[name])
    return node


def _refuse_endless_references(definitions: dict[str, Schema]) -> None:
    def references(node: Schema) -> Iterator[str]:
        """Yields the names of the definitions that apply to the same value as the node."""
        if isinstance(node, dict):
            if "$ref" in node:
                yield node["$ref"].rpartition("/")[2]
            for keyword in _BRANCHES:
                for branch in node.get(keyword, ()):
                    yield from references(branch)

    graph = {name: set(references(node)) for name, node in definitions.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError:
        raise GrammarError(
            "A $ref leads back to itself without describing a value. Recurse only within an "
            "object's properties or an array's items."
        ) from None


def map_children(node: dict[str, Any], function: Callable[[Any], Any]) -> dict[str, Any]:
    result = dict(node)
    for keyword, value in node.items():
        if keyword in _ONE:
            result[keyword] = function(value)
        elif keyword in _NAMED:
            result[keyword] = {name: function(child) for name, child in value.items()}
        elif keyword in (*_BRANCHES, "prefixItems"):
            result[keyword] = list(map(function, value))
    return result


def nodes(schema: Schema) -> list[dict[str, Any]]:
    """Returns the schema and all its subschemas, but for `true` and `false`."""
    found = [schema] if isinstance(schema, dict) else []
    for node in found:  # It grows meanwhile.
        map_children(node, lambda child: found.append(child) if isinstance(child, dict) else None)
    return found


def closed(schema: dict[str, Any]) -> dict[str, Any]:
    """Allows only the properties and items that are listed, as a schema's author expects.

    Every answer to the result is one to `schema`. A schema that merges subschemas stays as it is,
    since one part may list what another does not.
    """
    return schema if any(map(_merges, nodes(schema))) else _closed(schema)


def _merges(node: dict[str, Any]) -> bool:
    keywords = node.keys() - {"$defs"}
    return len(node.get("allOf", ())) > 1 or (len(keywords) > 1 and bool(keywords & COMBINATORS))


def _closed(schema: Any) -> Any:
    if isinstance(schema, bool):
        return schema
    node = map_children(schema, _closed)
    if node.keys() & {"const", "enum"}:
        return node
    if node.keys() & {"properties", "patternProperties"}:
        node.setdefault("type", "object")
    elif node.keys() & {"items", "prefixItems"}:
        node.setdefault("type", "array")
    listed = node.get("properties", {})
    required = node.get("required", [])
    enough = isinstance(required, list) and all(str(name) in listed for name in required)
    if (listed or "patternProperties" in node) and enough and "minProperties" not in node:
        node.setdefault("additionalProperties", False)
    if (prefix := node.get("prefixItems")) and node.get("minItems", 0) in range(len(prefix) + 1):
        node.setdefault("items", False)
    return node
