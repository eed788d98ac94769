"""The last check of an answer to a structural tag, when xgrammar has enforced it.

xgrammar does not say where a tool call's arguments lie, so the answer is read again. Each part of
the tag maps the positions at which it may start to those at which it may end. A part with a schema
ends nowhere unless its value meets that schema.
"""

import functools
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import regex

from maxtext_vllm.adapters.vllm.structured_output.answers import TOO_COSTLY, check_value
from maxtext_vllm.adapters.vllm.structured_output.compile_process import STEP_SECONDS
from maxtext_vllm.adapters.vllm.structured_output.schemas import GrammarError
from maxtext_vllm.adapters.vllm.structured_output.tags import Format, schema_formats
from maxtext_vllm.compat.vllm.front_end import xml_arguments

type Positions = set[int]

_READABLE = ("json", *xml_arguments.STYLES)
_SPACE = re.compile(r"\s*")


def require_readable(tag: Format) -> None:
    for part in schema_formats(tag):
        if part["json_schema"] and (style := part.get("style", part["type"])) not in _READABLE:
            raise GrammarError(f"arguments in the style {style} cannot be checked")


def check_tagged_answer(texts: Sequence[str], tag: Format) -> None:
    """Raises unless the answer's tool calls meet the tag's schemas.

    `texts` are the answer without its stop token, and with it: a tag may end with that.
    """
    if not any(part["json_schema"] for part in schema_formats(tag)):
        return
    readers = [_Reader(text) for text in texts]
    if not any(len(reader.text) in reader.ends(tag, {0}) for reader in readers):
        raise readers[0].fault


class _Reader:
    def __init__(self, text: str) -> None:
        self.text = text
        self.fault = GrammarError("The answer's tool call is malformed. Try again.")
        self._deadline = time.thread_time() + STEP_SECONDS

    def ends(self, part: Format, starts: Positions) -> Positions:
        if not starts:
            return starts
        self._check_time()
        match part:
            case {"type": "const_string"}:
                return self._after(part["value"], starts)
            case {"json_schema": schema, "style": style} if style in _READABLE:
                return {end for at in starts for end in self._value(schema, style, at)}
            case {"type": "regex"}:
                return {end for start in starts for end in self._matches(part["pattern"], start)}
            case {"type": "sequence"}:
                return functools.reduce(lambda at, e: self.ends(e, at), part["elements"], starts)
            case {"type": "or"}:
                return self._any_of(part["elements"], starts)
            case {"type": "tag"}:
                return self._tag(part, starts)
            case {"type": "optional"}:
                return starts | self.ends(part["content"], starts)
            case {"type": "plus" | "star" | "repeat"}:  # The grammar has counted them.
                return _repeated(lambda at: self.ends(part["content"], at), starts)
            case {"type": "tags_with_separator"}:
                return self._separated(part["tags"], part["separator"], starts)
            case {"type": "triggered_tags"}:
                return self._triggered(part["triggers"], part["tags"], starts)
            case {"type": "dispatch"}:
                triggers = [trigger for trigger, _ in part["rules"]]
                tags = [_tag_of(trigger, content) for trigger, content in part["rules"]]
                return self._triggered(triggers, tags, starts)
        if any(each["json_schema"] for each in schema_formats(part)):
            raise GrammarError(f"A schema within {part['type']} cannot be checked. Simplify it.")
        return self._free_text(part.get("excludes", ()), starts)

    def _check_time(self) -> None:
        if time.thread_time() > self._deadline:
            raise GrammarError(TOO_COSTLY)

    def _after(self, mark: Any, starts: Positions) -> Positions:
        """Returns where `mark` may end. It is a text, a list of them, or a token."""
        if isinstance(mark, dict):
            return self._free_text((), starts)
        texts = [mark] if isinstance(mark, str) else mark
        return {at + len(text) for text in texts for at in starts if self.text.startswith(text, at)}

    def _any_of(self, parts: Iterable[Format], starts: Positions) -> Positions:
        return {end for part in parts for end in self.ends(part, starts)}

    def _tag(self, tag: Format, starts: Positions) -> Positions:
        content, end = tag["content"], tag["end"]
        if content["type"] == "any_text" and not isinstance(end, dict):
            marks = [end] if isinstance(end, str) else end
            content = content | {"excludes": [*content["excludes"], *filter(None, marks)]}
        return self._after(end, self.ends(content, self._after(tag["begin"], starts)))

    def _separated(self, tags: Sequence[Format], separator: str, starts: Positions) -> Positions:
        first = self._any_of(tags, starts)
        return starts | _repeated(lambda at: self._any_of(tags, self._after(separator, at)), first)

    def _triggered(
        self, triggers: Sequence[str], tags: Sequence[Format], starts: Positions
    ) -> Positions:
        def call(at: Positions) -> Positions:
            free = self._free_text(triggers, at)
            return self._any_of(tags, {p for p in free if self.text.startswith(tuple(triggers), p)})

        return self._free_text(triggers, _repeated(call, starts))

    def _free_text(self, excludes: Sequence[str], starts: Positions) -> Positions:
        ends: Positions = set()
        for start in sorted(starts):
            if start not in ends:
                found = ((self.text.find(text, start), len(text)) for text in excludes)
                stop = min((at + size for at, size in found if at >= 0), default=len(self.text) + 1)
                ends.update(range(start, stop))
        return ends

    def _matches(self, pattern: str, start: int) -> Iterator[int]:
        compiled = regex.compile(pattern, regex.DOTALL)
        for end in range(start, len(self.text) + 1):
            self._check_time()
            match = compiled.fullmatch(self.text, start, end, partial=True, timeout=STEP_SECONDS)
            if not match:
                return
            if not match.partial:
                yield end

    def _value(self, schema: dict[str, Any], style: str, start: int) -> Iterable[int]:
        self._check_time()
        try:
            if style == "json":
                value, end = json.JSONDecoder().raw_decode(self.text, self._past_space(start))
            else:
                value, end = xml_arguments.read_arguments(self.text, start, style, schema)
            check_value(value, schema, end - start)
        except GrammarError as error:
            self.fault = error
            return ()
        except ValueError:
            return ()
        return range(end, self._past_space(end) + 1)

    def _past_space(self, at: int) -> int:
        space = _SPACE.match(self.text, at)
        assert space
        return space.end()


def _tag_of(begin: str, content: Format) -> Format:
    return {"type": "tag", "begin": begin, "content": content, "end": ""}


def _repeated(step: Callable[[Positions], Positions], starts: Positions) -> Positions:
    """Returns the positions at which any number of steps may end."""
    reached = new = starts
    while new := step(new) - reached:
        reached = reached | new
    return reached
