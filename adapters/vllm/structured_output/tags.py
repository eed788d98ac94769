"""Structural tags, the grammars that vLLM's tool parsers make. xgrammar defines their format.

The common ones are translated to llguidance's Lark, which enforces more of JSON Schema.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import llguidance
import xgrammar

from maxtext_vllm.adapters.vllm.structured_output.schemas import GrammarError

type Format = dict[str, Any]


def parse(text: str) -> Format:
    """Returns the tag's `format`, with every default filled in. The legacy form is read too."""
    try:
        values = json.loads(text)
        if "structures" in values:
            items = [xgrammar.StructuralTagItem(**item) for item in values["structures"]]
            tag = xgrammar.StructuralTag.from_legacy_structural_tag(items, values["triggers"])
        else:
            tag = xgrammar.StructuralTag.model_validate(values)
    except (KeyError, TypeError, ValueError) as error:
        raise GrammarError(f"The structural tag is malformed: {str(error)[:500]}") from None
    return dict(tag.format.model_dump())


def schema_formats(value: Any) -> Iterator[Format]:
    """Yields each part of a tag that holds a JSON schema."""
    if isinstance(value, dict) and "json_schema" in value:
        yield value
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from schema_formats(part)


class LarkWriter:
    """Writes a structural tag as Lark rules.

    `json_rule` gives the name of a rule for a JSON schema, which its caller defines.
    """

    def __init__(self, json_rule: Callable[[Any], str]) -> None:
        self._json_rule = json_rule
        self.rules: list[str] = []

    def expression(self, part: Format) -> str:
        match part:
            case {"type": "const_string"}:
                return literal(part["value"])
            case {
                "type": "json_schema",
                "style": "json",
                "any_order": False,
                "max_whitespace_cnt": None,
                "excludes": [],
            }:
                return self._json_rule(part["json_schema"])
            case {"type": "regex"}:
                return f"/{llguidance.regex_to_lark(part['pattern'], 'dws')}/"
            case {"type": "sequence"}:
                return self._rule(" ".join(map(self.expression, part["elements"])))
            case {"type": "or"}:
                return self._rule(" | ".join(map(self.expression, part["elements"])))
            case {"type": "tag", "begin": str()}:
                return self._tag(part)
            case {"type": "tags_with_separator"}:
                return self._separated(part)
            case {"type": "triggered_tags"}:
                return self._triggered(part)
        raise GrammarError(f"the structural tag's {part['type']} part is not supported")

    def _rule(self, body: str, attribute: str = "") -> str:
        name = f"part_{len(self.rules)}"
        self.rules.append(f"{name}{attribute}: {body}")
        return name

    def _terminal(self, body: str) -> str:
        name = f"TEXT_{len(self.rules)}"
        self.rules.append(f"{name}: {body}")
        return name

    def _tag(self, tag: Format, skip: int = 0) -> str:
        ends = tag["end"] if isinstance(tag["end"], list) else [tag["end"]]
        if not all(isinstance(text, str) for text in (tag["begin"], *ends)):
            raise GrammarError("a token as a tag's begin or end is not supported")
        begin = literal(tag["begin"][skip:])
        return self._rule(f"{begin} {self.expression(tag['content'])} {_any_of(ends)}")

    def _separated(self, part: Format) -> str:
        tag = self._rule(" | ".join(map(self._tag, part["tags"])))
        body = tag if part["stop_after_first"] else f"{tag} ({literal(part['separator'])} {tag})*"
        return self._rule(body if part["at_least_one"] else f"({body})?")

    def _triggered(self, part: Format) -> str:
        """Returns a rule for free text, in which a trigger must go on as one of its tags."""
        first = self._rule(" | ".join(map(self._tag, part["tags"])))
        triggers = part["triggers"]
        banned = _any_of([*triggers, *part["excludes"]])
        text = self._terminal(f"/(?s:.*)/ & ~(/(?s:.*)/ {banned} /(?s:.*)/)")
        calls = []
        for trigger in triggers:
            tags = [tag for tag in part["tags"] if tag["begin"].startswith(trigger)]
            rests = " | ".join(self._tag(tag, len(trigger)) for tag in tags)
            calls.append(f"{self._rule(f'{text} {literal(trigger)}', '[lazy]')} ({rests})")
        call = self._rule(" | ".join(calls))
        match part["at_least_one"], part["stop_after_first"]:
            case True, True:
                return first
            case True, False:
                return self._rule(f"{first} {call}* {text}")
            case False, True:
                return self._rule(f"{call} | {text}")
        return self._rule(f"{call}* {text}")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _any_of(texts: Sequence[str]) -> str:
    return f"({' | '.join(map(literal, texts))})"
