"""Seeded JSON schemas, with keywords in combinations that grammars are known to get wrong."""

import datetime
import decimal
import enum
import pathlib
import random
import typing
import uuid

import pydantic

_NAMES = ["a", "b", "c", "é", 'q"']
_VALUES = [0, 1, 2.5, -3, "a", "bc", 'x"y', "", True, None, [1], {"a": 1}]
_PATTERNS = ["^[a-c]{2,4}$", r"\d\d", "^a", "z$", "^(ab|c)+$", "^.{1,3}$", r"^\S+@x$", "^a|b$"]
_FORMATS = ["date", "date-time", "email", "ipv4", "uuid", "uri", "path", "json-pointer", "uuid4"]


def random_schema(seed):
    rng = random.Random(seed)
    schema = _schema(rng, 2)
    if "$ref" in str(schema):
        tree = {"type": "object", "properties": {"a": {"$ref": "#/$defs/tree"}}}
        schema["$defs"] = {"one": _typed(rng, 0), "tree": tree}
    return schema


def _some(rng, chance, options):
    return {key: make() for key, make in options.items() if rng.random() < chance}


def _schema(rng, depth):
    def child():
        return _schema(rng, depth - 1)

    def children():
        return [child() for _ in range(rng.randint(1, 3))]

    kind = rng.random()
    if kind < 0.1:
        listed = rng.choice([{"enum": rng.sample(_VALUES, 3)}, {"const": rng.choice(_VALUES)}])
        return listed | (_typed(rng, 0) if rng.random() < 0.3 else {})
    if kind < 0.65 or not depth:
        return _typed(rng, depth)
    schema = _typed(rng, depth) if rng.random() < 0.4 else {}
    combined = [
        lambda: {"anyOf": children()},
        lambda: {"anyOf": children()},
        lambda: {"oneOf": children()},
        lambda: {"allOf": children()},
        lambda: {"$ref": rng.choice(["#/$defs/one", "#/$defs/tree"])},
        lambda: rng.choice([{"not": child()}, {"if": child(), "then": child()}]),
    ]
    return schema | rng.choice(combined)()


def _typed(rng, depth):
    def child():
        return _schema(rng, max(depth - 1, 0)) if depth else {"type": "boolean"}

    def names():
        return rng.sample(_NAMES, rng.randint(1, 3))

    bounds = {
        rng.choice(["minimum", "exclusiveMinimum"]): lambda: rng.choice([-20, -1.5, 0, 3, 10]),
        rng.choice(["maximum", "exclusiveMaximum"]): lambda: rng.choice([-1, 7, 12.5, 1000]),
    }
    number = _some(rng, 0.5, bounds) | _some(rng, 0.2, {"multipleOf": lambda: rng.choice([2, 7])})
    name = rng.choice(["object", "object", "array", "string", "integer", "number", "boolean"])
    schema = {"type": [name, "null"] if rng.random() < 0.1 else name}
    if name in ("integer", "number"):
        schema |= number
    elif name == "string":
        options = {
            "minLength": lambda: rng.randint(0, 3),
            "maxLength": lambda: rng.randint(2, 12),
            "pattern": lambda: rng.choice(_PATTERNS),
            "format": lambda: rng.choice(_FORMATS),
        }
        schema |= _some(rng, 0.3, options)
    elif name == "array":
        options = {
            "prefixItems": lambda: [child(), child()],
            "minItems": lambda: rng.randint(0, 3),
            "maxItems": lambda: rng.randint(1, 4),
        }
        schema |= _some(rng, 0.8, {"items": child}) | _some(rng, 0.3, options)
        schema |= _some(rng, 0.05, {"uniqueItems": lambda: True, "contains": child})
    elif name == "object":
        schema |= _some(rng, 0.8, {"properties": lambda: {key: child() for key in names()}})
        known = list(schema.get("properties", ())) if rng.random() < 0.7 else names()
        options = {
            "patternProperties": lambda: {"^[a-c]$": child()},
            "propertyNames": lambda: rng.choice([{"enum": names()}, {"maxLength": 2}]),
            "minProperties": lambda: rng.randint(1, 2),
            "maxProperties": lambda: rng.randint(1, 3),
        }
        schema |= _some(rng, 0.7, {"required": lambda: known}) | _some(rng, 0.1, options)
        schema |= _some(rng, 0.3, {"additionalProperties": lambda: rng.choice([False, child()])})
        schema |= _some(rng, 0.03, {"dependentRequired": lambda: {"a": ["b"]}})
    if rng.random() < 0.1:
        del schema["type"]
    return schema


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: typing.Literal["cat"]
    lives: int = pydantic.Field(ge=0, le=9)


class Dog(pydantic.BaseModel):
    kind: typing.Literal["dog"]
    friends: list["Dog"] = pydantic.Field(max_length=1)


def _field(kind, **limits):
    return typing.Annotated[kind, pydantic.Field(**limits)]


PYDANTIC_FIELDS = {
    "HttpUrl": pydantic.HttpUrl,
    "multiple_of": _field(int, multiple_of=7, ge=1, le=1000),
    "pattern with max_length": _field(str, pattern="^[a-z]+$", max_length=5),
    "bytes": bytes,
    "Path": pathlib.Path,
    "UUID4": pydantic.UUID4,
    "UUID": uuid.UUID,
    "datetime": datetime.datetime,
    "timedelta": datetime.timedelta,
    "Decimal": decimal.Decimal,
    "SecretStr": pydantic.SecretStr,
    "optional enum": Colour | None,
    "tuple": tuple[int, bool],
    "dict": dict[str, int],
    "dict by enum": dict[Colour, int],
    "int64": _field(int, ge=-(2**63), le=2**63 - 1),
    "discriminated union": _field(Cat | Dog, discriminator="kind"),
}


def pydantic_schema(kind):
    return pydantic.create_model("Answer", value=(kind, ...)).model_json_schema()
