"""Refuses the bad HTTP requests that vLLM would answer wrongly, slowly or with a 500.

These checks need the whole body. The platform's hook sees one prompt's sampling options, and only
once vLLM has done costly work on them.
"""

import contextlib
import json
import math
from collections.abc import Callable
from typing import Any, NoReturn

from fastapi import HTTPException
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.routing import get_route_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm import envs
from vllm.config import VllmConfig
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response

from maxtext_vllm.adapters.vllm.server import body_fields
from maxtext_vllm.compat.vllm import hooks
from maxtext_vllm.utils import host

MAX_BODY = "MAXTEXT_VLLM_MAX_BODY_MB"
MAX_CONSTRAINT_BYTES = 64 << 10
MAX_PROPERTIES = 400

_CONSTRAINTS = ("response_format", "structured_outputs", "text")
_NO_STORE = (
    "This server keeps no responses. Send the whole conversation as input, or start the server "
    "with VLLM_ENABLE_RESPONSES_API_STORE=1."
)
_NOT_IMPLEMENTED = {
    "/scale_elastic_ep": "Scaling is not implemented. Restart with --data-parallel-size.",
    "/weight_checker": (
        "/weight_checker is not implemented. /update_weights checks every tensor before any is "
        "replaced, and /weight_info gives the version that is served."
    ),
}


class Guard:
    """Middleware that refuses bad requests. It checks a body as the route reads it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        _max_body_mib(None)  # A mistake in the setting stops the server as it starts.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not hooks.is_active():
            await self._app(scope, receive, send)
        elif problem := _problem_with_path(get_route_path(scope)):
            error = create_error_response(problem).model_dump()
            await JSONResponse(error, 400)(scope, receive, send)
        else:
            await self._app(scope, _checking(scope, receive), send)


def _problem_with_path(path: str) -> str | None:
    stored = path.startswith("/v1/responses/") and path != "/v1/responses/render"
    if stored and not envs.VLLM_ENABLE_RESPONSES_API_STORE:
        return _NO_STORE
    return _NOT_IMPLEMENTED.get(path)


def _max_body_mib(config: VllmConfig | None) -> int:
    model = config and config.model_config
    takes_files = model and (model.supports_multimodal_inputs or model.enable_prompt_embeds)
    return host.count(MAX_BODY, 64 if takes_files else 32)


def _checking(scope: Scope, receive: Receive) -> Receive:
    body = bytearray()

    async def checked() -> Message:
        message = await receive()
        if message["type"] == "http.request":
            body.extend(message.get("body", b""))
            engine = scope["app"].state.engine_client
            config = engine and engine.vllm_config
            if len(body) > (limit := _max_body_mib(config)) << 20:
                _refuse(
                    f"The body is over {limit} MiB. Split the request, or raise {MAX_BODY}.", 413
                )
            if not message.get("more_body"):
                route = str(getattr(scope.get("route"), "path", scope["path"]))
                priority = Headers(scope=scope).get("x-vllm-priority")
                check_body(body, route, config, priority)
                body.clear()
        return message

    return checked


def _refuse(message: str, status: int = 400) -> NoReturn:
    raise HTTPException(status, message)


def _parsed(body: bytes | bytearray) -> dict[str, Any]:
    """Returns the body's JSON object, or an empty one where vLLM has its own error to give."""

    def finite(text: str) -> float:
        if not math.isfinite(value := float(text)):
            _refuse(f"The body holds {text[:20]}, which is not a finite number.")
        return value

    try:
        values = json.loads(body, parse_float=finite, parse_constant=finite)
        json.dumps(values, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        _refuse("A string holds half of a surrogate pair. Was it cut within a character?")
    except RecursionError:
        _refuse("The body is nested too deeply.")
    except ValueError:
        return {}
    return values if isinstance(values, dict) else {}


def check_body(
    body: bytes | bytearray, route: str, config: VllmConfig | None, priority: str | None = None
) -> None:
    """Raises an HTTP 400 if the body must be refused.

    `config` is the engine's: `vllm launch render` has none. `priority` is a header's.
    """
    values = _parsed(body)
    pools = bool(config and config.model_config.runner_type == "pooling")
    if problem := body_fields.problem_with(route, values, pools=pools):
        _refuse(problem)
    for name in _CONSTRAINTS:
        given = values.get(name)
        if isinstance(given, dict) and len(json.dumps(given)) > MAX_CONSTRAINT_BYTES:
            _refuse(f"{name} is over {MAX_CONSTRAINT_BYTES >> 10} KiB. Simplify it.")
    constraints = [values.get(name) for name in _CONSTRAINTS]
    if body_fields.forces_a_call(values):
        constraints.append(values.get("tools"))
    if _property_pairs(constraints) > MAX_PROPERTIES**2:
        _refuse(
            f"The schema has too many properties: one object may have {MAX_PROPERTIES}, and "
            "several fewer. Nest them in smaller objects."
        )
    if values.get("use_beam_search") and abs(_number(float, values.get("length_penalty"))) > 10:
        _refuse("length_penalty would overflow. Keep it from -10 to 10.")
    if values.get("previous_response_id") and not envs.VLLM_ENABLE_RESPONSES_API_STORE:
        _refuse(_NO_STORE)
    if config is None:
        return
    _check_count(values)
    _check_ids(values, config.model_config.get_vocab_size())
    asks_priority = _number(int, priority or values.get("priority"))
    if asks_priority and config.scheduler_config.policy != "priority":
        _refuse("priority has no effect unless the server has --scheduling-policy priority.")


def _property_pairs(left: list[Any]) -> int:
    """Returns the sum of the squares of each object's number of properties.

    xgrammar's time and memory grow with that.
    """
    pairs = 0
    while left:
        match value := left.pop():
            case dict():
                if isinstance(properties := value.get("properties"), dict):
                    pairs += len(properties) ** 2
                left += value.values()
            case list():
                left += value
            case str() if value.lstrip().startswith("{"):  # A schema may be sent as text.
                with contextlib.suppress(RecursionError, ValueError):
                    left.append(json.loads(value))
    return pairs


def _number[T](kind: Callable[[Any], T], value: Any) -> T:
    """Returns `value` as a number, or 0 for one that vLLM will refuse."""
    try:
        return kind(value)
    except (OverflowError, TypeError, ValueError):
        return kind(0)


def _rows(value: Any, row: Any) -> list[Any]:
    """Returns the prompts of a field that holds one prompt, or a list of them."""
    return value if isinstance(value, list) and value and isinstance(value[0], row) else [value]


def _check_count(values: dict[str, Any]) -> None:
    """Refuses a request for too many sequences: vLLM makes them all before it schedules any."""
    names = "data_2", "documents", "input", "items", "prompt", "text_2", "texts"
    texts = dict.fromkeys(names, (str, list))
    kinds = {"messages": list, **texts}
    prompts = max(len(_rows(values.get(name), row)) for name, row in kinds.items())
    if embeddings := values.get("prompt_embeds"):
        prompts = len(_rows(embeddings, str)) + (prompts if values.get("prompt") else 0)
    if prompts * _number(int, values.get("n") or 1) > envs.VLLM_MAX_N_SEQUENCES:
        _refuse(
            f"The number of prompts times n is over {envs.VLLM_MAX_N_SEQUENCES}. Split the "
            "request, or raise the server's VLLM_MAX_N_SEQUENCES."
        )


def _check_ids(values: dict[str, Any], vocab_size: int) -> None:
    """Refuses a prompt with token ids outside the vocabulary.

    The engine checks again, but vLLM may first give them to the tokenizer, which overflows.
    """
    for ids in _rows(values.get("prompt") or values.get("input"), list):
        if isinstance(ids, list) and any(type(i) is int and not 0 <= i < vocab_size for i in ids):
            _refuse(f"The prompt holds a token id outside the vocabulary of {vocab_size}.")
