"""Makes a required, named or strict tool call meet its schema, or refuses the request.

vLLM leaves a required call's arguments free unless its tool says `strict`, and some of its parsers
constrain nothing. Its XML parsers take a parameter whose type is behind `$ref` or `const` for a
string. Each patch can go when vLLM mends that.
"""

import functools
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.parser.engine import parser_engine
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.tool_parsers import structural_tag_registry
from vllm.tool_parsers.utils import get_function_tools

from maxtext_vllm.compat.patch import patch
from maxtext_vllm.compat.vllm import hooks
from maxtext_vllm.compat.vllm.front_end.xml_arguments import typed_properties


@functools.cache
def enforce_schemas() -> None:
    if not hooks.is_active():
        return

    @patch(structural_tag_registry, "resolve_tool_strictness")
    def resolve(original: Any, tools: Any, tool_choice: Any, level: Any) -> Any:
        if _is_forced(tool_choice):
            make_strict = structural_tag_registry._with_tool_strict
            tools = [make_strict(t, True) if _strict(t) is None else t for t in tools]
        return original(tools, tool_choice, level)

    @patch(OnlineRenderer, "preprocess_chat")
    async def preprocess(original: Any, renderer: Any, request: Any, *args: Any, **kw: Any) -> Any:
        rendered = await original(renderer, request, *args, **kw)
        _require_shown(request)
        _require_grammar(request)
        return rendered

    @patch(OnlineRenderer, "adjust_harmony_request")
    def adjust(original: Any, renderer: Any, request: Any) -> None:
        """gpt-oss has no chat template, and takes this way instead."""
        original(renderer, request)
        _require_grammar(request)

    @patch(parser_engine, "find_tool_properties")
    def find(original: Any, tools: Any, name: str) -> Any:
        for function in map(_function, tools or ()):
            if getattr(function, "name", None) == name and getattr(function, "parameters", None):
                return typed_properties(function.parameters)
        return original(tools, name)


def _function(tool: Any) -> Any:
    """The Responses API puts a function's fields in the tool itself."""
    return getattr(tool, "function", tool)


def _strict(tool: Any) -> bool | None:
    return getattr(_function(tool), "strict", None)


def _is_forced(tool_choice: Any) -> bool:
    return tool_choice not in (None, "none", "auto")


def _require_shown(request: Any) -> None:
    for tool in getattr(request, "tools", None) or ():
        if not get_function_tools([tool]):
            raise VLLMValidationError(
                f"A tool of the type {tool.type} is never shown to this model. Leave it out.",
                parameter="tools",
            )


def _require_grammar(request: Any) -> None:
    """The tool parser has had its turn to give the request one. /tokenize has no `tool_choice`."""
    choice = getattr(request, "tool_choice", None)
    if choice in (None, "none") or not request.tools or request.extract_structured_outputs():
        return
    if _is_forced(choice) or any(map(_strict, request.tools)):
        raise VLLMValidationError(
            "This server cannot enforce a required, named or strict call, since it has no "
            '--tool-call-parser with a grammar. Send "tool_choice": "auto" and no "strict", and '
            "check the arguments yourself.",
            parameter="tool_choice",
        )
