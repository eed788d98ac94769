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

from maxtext_vllm.compat.patch import patch
from maxtext_vllm.compat.vllm import hooks as vllm_hooks
from maxtext_vllm.compat.vllm.front_end.xml_arguments import typed_properties


@functools.cache
def enforce_schemas() -> None:
    if not vllm_hooks.is_active():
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
        _require_grammar(request)
        return rendered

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
    """A choice among allowed tools has a mode of its own."""
    return getattr(tool_choice, "mode", tool_choice) not in (None, "none", "auto")


def _require_grammar(request: Any) -> None:
    """The tool parser has had its turn to give the request one. /tokenize has no `tool_choice`."""
    choice = getattr(request, "tool_choice", None)
    if choice in (None, "none") or not request.tools or request.extract_structured_outputs():
        return
    if _is_forced(choice) or any(map(_strict, request.tools)):
        raise VLLMValidationError(
            "This server's --tool-call-parser cannot enforce a required, named or strict call. "
            'Send "tool_choice": "auto" and no "strict", and check the arguments yourself.',
            parameter="tool_choice",
        )
