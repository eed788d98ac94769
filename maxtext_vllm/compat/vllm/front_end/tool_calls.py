"""Makes a required, named or strict tool call meet its schema, or refuses the request.

vLLM leaves a required call's arguments free unless its tool says `strict`, and some of its parsers
constrain nothing. Its XML parsers take a parameter whose type is behind `$ref` or `const` for a
string. Each patch can go when vLLM mends that.
"""

import functools
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.parser.abstract_parser import DelegatingParser
from vllm.parser.engine import parser_engine
from vllm.parser.harmony import HarmonyParser
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel
from vllm.tool_parsers.utils import get_function_tools

from maxtext_vllm.compat.patch import patch
from maxtext_vllm.compat.vllm import hooks
from maxtext_vllm.compat.vllm.front_end.xml_arguments import typed_properties


@functools.cache
def enforce_schemas() -> None:
    @patch(OnlineRenderer, "__init__")
    def start(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if hooks.is_active():
            self.parser = type("EnforcingParser", (_Enforces, self.parser or DelegatingParser), {})

    @patch(parser_engine, "find_tool_properties")
    def find(original: Any, tools: Any, name: str) -> Any:
        for function in map(_function, tools if tools and hooks.is_active() else ()):
            if getattr(function, "name", None) == name and getattr(function, "parameters", None):
                return typed_properties(function.parameters)
        return original(tools, name)


class _Enforces:
    """A mix-in for the parser that gives a request its grammar, once the prompt is rendered."""

    def adjust_request(self, request: Any) -> Any:
        tools = request.tools
        if tools and not isinstance(self, HarmonyParser):  # That has built-in tools.
            _require_shown(tools)
        if tools and _is_forced(request.tool_choice):
            if all(_strict(tool) is not False for tool in tools):
                self.tool_strict_level = ToolStrictLevel.PARAMETER
            else:
                request.tools = [_strict_unless_said(tool) for tool in tools]
        try:
            adjusted = super().adjust_request(request)  # type: ignore[misc]
        finally:
            request.tools = tools
        _require_grammar(adjusted)
        return adjusted


def _function(tool: Any) -> Any:
    """Returns a tool's function. The Responses API puts a function's fields in the tool itself."""
    return getattr(tool, "function", tool)


def _strict(tool: Any) -> bool | None:
    return getattr(_function(tool), "strict", None)


def _strict_unless_said(tool: Any) -> Any:
    tool = tool.model_copy(deep=True)
    for function in map(_function, getattr(tool, "tools", [tool])):  # A namespace holds several.
        if getattr(function, "strict", False) is None:
            function.strict = True
    return tool


def _is_forced(tool_choice: Any) -> bool:
    return tool_choice not in (None, "none", "auto")


def _require_shown(tools: Any) -> None:
    for tool in tools:
        if not get_function_tools([tool]):
            raise VLLMValidationError(
                f"A tool of the type {tool.type} is never shown to this model. Leave it out.",
                parameter="tools",
            )


def _require_grammar(request: Any) -> None:
    """Raises if a required, named or strict call has got no grammar from the tool parser."""
    choice = request.tool_choice
    if choice in (None, "none") or not request.tools or request.extract_structured_outputs():
        return
    if _is_forced(choice) or any(map(_strict, request.tools)):
        raise VLLMValidationError(
            "This server cannot enforce a required, named or strict call, since it has no "
            '--tool-call-parser with a grammar. Send "tool_choice": "auto" and no "strict", and '
            "check the arguments yourself.",
            parameter="tool_choice",
        )
