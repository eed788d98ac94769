"""The last check of a JSON answer, by jsonschema, which shares no code with the grammars.

It finds what a grammar cannot express: two branches of a `oneOf` that both match, a repeated key,
or a number that rounds onto its bound.
"""

import contextvars
import fractions
import json
from collections.abc import Callable, Iterator
from typing import Any

import jsonschema
import regex

from maxtext_vllm.adapters.vllm.structured_output.schemas import GrammarError

TOO_COSTLY = "The answer is too costly to check against the schema. Simplify it."
_CHECKS_AT_FIRST = 10_000
_CHECKS_A_BYTE = 10
_PATTERN_SECONDS = 0.25
_checks_left: contextvars.ContextVar[Iterator[int]] = contextvars.ContextVar("checks_left")

type Keyword = Callable[[Any, Any, Any, Any], Any]


def check_answer(text: bytes, schema: dict[str, Any]) -> None:
    try:
        value = json.loads(text.decode())
    except RecursionError:
        raise GrammarError(TOO_COSTLY) from None
    except ValueError as error:
        raise GrammarError(f"The answer could not be checked: {error}. Try again.") from None
    check_value(value, schema, len(text))


def check_value(value: Any, schema: dict[str, Any], size: int) -> None:
    """Raises unless `value` meets the schema. `size` is the length of the value's text."""
    _checks_left.set(iter(range(_CHECKS_AT_FIRST + _CHECKS_A_BYTE * size)))
    try:
        broken = next(_Validator(schema).iter_errors(value), None)
    except (TimeoutError, RecursionError):
        raise GrammarError(TOO_COSTLY) from None
    except (ValueError, regex.error) as error:
        raise GrammarError(f"The answer could not be checked: {error}. Try again.") from None
    if broken:
        raise GrammarError(
            f"The answer breaks the schema's {broken.validator} at {broken.json_path}, which no "
            "grammar can rule out beforehand. Try again, or do without that keyword."
        )


def _matches(pattern: str, text: str) -> bool:
    """Returns whether the pattern occurs in the text.

    Unlike `re`, which jsonschema uses, this can be stopped when it backtracks for ever.
    """
    return regex.search(pattern, text, regex.ASCII, timeout=_PATTERN_SECONDS) is not None


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[Any]:
    if isinstance(value, str) and not _matches(pattern, value):
        yield jsonschema.ValidationError("no match")


def _pattern_properties(validator: Any, patterns: Any, value: Any, schema: Any) -> Iterator[Any]:
    for name in value if isinstance(value, dict) else ():
        for pattern, subschema in patterns.items():
            if _matches(pattern, name):
                yield from validator.descend(value[name], subschema, path=name)


def _additional_properties(validator: Any, rest: Any, value: Any, schema: Any) -> Iterator[Any]:
    patterns = schema.get("patternProperties", ())
    for name in value if isinstance(value, dict) else ():
        listed = name in schema.get("properties", ())
        if not listed and not any(_matches(pattern, name) for pattern in patterns):
            yield from validator.descend(value[name], rest, path=name)


def _multiple_of(validator: Any, step: Any, value: Any, schema: Any) -> Iterator[Any]:
    """Checks `multipleOf` in decimal: as floats, 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and _decimal(value) % _decimal(step):
        yield jsonschema.ValidationError("not a multiple")


def _decimal(number: float) -> fractions.Fraction:
    return fractions.Fraction(str(number))


def _counted(keyword: Keyword) -> Keyword:
    """Returns a keyword's check, changed to raise once the budget of checks is spent.

    Nested branches can take time that is exponential in the schema's size.
    """

    def run(*arguments: Any) -> Any:
        if next(_checks_left.get(), None) is None:
            raise TimeoutError
        return keyword(*arguments)

    return run


_KEYWORDS = jsonschema.Draft202012Validator.VALIDATORS | {
    "additionalProperties": _additional_properties,
    "multipleOf": _multiple_of,
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
}
_Validator = jsonschema.validators.extend(
    jsonschema.Draft202012Validator, {name: _counted(each) for name, each in _KEYWORDS.items()}
)
