"""Finds columns by their names, and reads chat messages in the forms that datasets hold them."""

import ast
import contextlib
import json
from collections.abc import Collection, Iterator
from typing import Any

from maxtext_vllm.errors import ConfigError

type Messages = list[dict[str, Any]]

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
ROLES = "system", "developer", "user", "assistant", "tool", "function", "ipython"


def column_named(columns: Collection[str], name: str, place: str) -> str | None:
    """Returns the column with this name, or else with it but for case and outer spaces."""
    if name in columns:
        return name
    alike = [each for each in columns if each.strip().lower() == name.lower()]
    if len(alike) > 1:
        raise ConfigError(f"Any of the columns {alike} of {place} could be {name}. Rename one.")
    return next(iter(alike), None)


def require_object(columns: Any, place: str) -> None:
    if not isinstance(columns, dict):
        raise ConfigError(f"{place} must be an object with named columns, not {columns!r:.80}.")


def unpacked(value: Any) -> Any:
    """Parses a list or an object that a cell holds as text: JSON, or what pandas writes."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in json.loads, ast.literal_eval:
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return parse(value)
    return value


def without_nulls(value: Any) -> Any:
    """Arrow gives every object the fields that any has, and a template asks which are there."""
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def as_messages(value: Any) -> Messages | None:
    """Returns the value as transformers' chat messages, or None if it is something else."""
    if isinstance(value, str) and ("role" in value or "from" in value):
        value = unpacked(value)
    if not isinstance(value, list) or not value:
        return None
    messages = list(map(_as_message, value))
    return messages if all(messages) else None


def _as_message(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {}
    message = {key: each for key, each in value.items() if each is not None}
    if "role" not in message and isinstance(speaker := message.pop("from", None), str):
        message["role"] = _SHAREGPT_ROLES.get(speaker.lower(), speaker.lower())
        message |= {"content": message.pop("value")} if "value" in message else {}
        if message["role"] == "function_call":
            called = unpacked(message.get("content"))
            each = called if isinstance(called, list) else [called]
            calls = [{"type": "function", "function": function} for function in each]
            message = {"role": "assistant", "tool_calls": calls}
    if isinstance(calls := unpacked(message.pop("tool_calls", None)), list) and calls:
        message = {"content": ""} | message | {"tool_calls": list(map(_as_call, calls))}
    elif calls:
        return {}
    is_whole = isinstance(message.get("role"), str) and "content" in message
    return message if is_whole else {}


def _as_call(call: Any) -> Any:
    """OpenAI's arguments are JSON within a text, which a template would quote again."""
    call = without_nulls(call)
    function = call.get("function", call) if isinstance(call, dict) else None
    if isinstance(function, dict) and "arguments" in function:
        function["arguments"] = unpacked(function["arguments"])
    return call


def template_options(columns: dict[str, Any], place: str) -> dict[str, Any]:
    """Returns what a row gives the chat template besides its messages, under TRL's names."""
    tools = without_nulls(unpacked(columns.get("tools")) or [])
    options = without_nulls(unpacked(columns.get("chat_template_kwargs")) or {})
    if not (isinstance(tools, list) and isinstance(options, dict)):
        raise ConfigError(f"In {place}, tools must be a list, and chat_template_kwargs an object.")
    return options | ({"tools": tools} if tools else {})


def texts_in(value: Any) -> Iterator[str]:
    """Yields the texts within a text, a list of messages, or a message's list of parts."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for each in value:
            yield from texts_in(each)
    elif isinstance(value, dict):
        yield from texts_in(value.get("content") or value.get("text"))
