"""What the server and `run-batch` both set up, and the server's calls to the worker."""

import contextlib
import json

from starlette.responses import JSONResponse
from starlette.routing import get_route_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm import envs
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response

from maxtext_vllm.compat.vllm.engine.failed_requests import BAD_REQUEST
from maxtext_vllm.compat.vllm.front_end import request_state
from maxtext_vllm.compat.vllm.processes import stopping


def prepare() -> None:
    request_state.raise_failures()
    stopping.end_with_the_engine()


class Prepares:
    """Middleware that calls `prepare`, since only middleware reaches each API server process."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            prepare()
        await self._app(scope, receive, send)


class BlamesClient:
    """Middleware that answers with a 400 where the worker has refused a call.

    Only the text of the worker's error reaches the server, which takes it for a fault of its own.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        held: list[Message] = []

        async def hold_errors(message: Message) -> None:
            if held or message.get("status") == 500:
                held.append(message)
            else:
                await send(message)

        try:
            await self._app(scope, receive, hold_errors)
            body = b"".join(message.get("body", b"") for message in held)
            text = json.loads(body)["error"]["message"] if BAD_REQUEST.encode() in body else ""
        except Exception as error:
            if BAD_REQUEST not in (text := str(error)):
                raise
        if reason := text.partition(BAD_REQUEST)[2]:
            await JSONResponse(create_error_response(reason).model_dump(), 400)(
                scope, receive, send
            )
        else:
            for message in held:
                await send(message)


class PausesForUpdates:
    """Middleware that labels every token with the version of the weights that made it.

    vLLM replaces the weights in one call and their version in the next, and steps run between them.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        finishes = (
            scope.get("method") == "POST" and get_route_path(scope) == "/finish_weight_update"
        )
        engine = finishes and envs.VLLM_SERVER_DEV_MODE and scope["app"].state.engine_client
        if not engine:
            await self._app(scope, receive, send)
            return
        answer: list[Message] = []

        async def hold(message: Message) -> None:
            answer.append(message)

        async def pause_once_read() -> Message:
            """A client that is slow to send its body must not hold up the others."""
            message = await receive()
            is_last = message["type"] == "http.request" and not message.get("more_body")
            if is_last and not await engine.is_paused():
                await engine.pause_generation(mode="keep", clear_cache=False)
                afterwards.push_async_callback(engine.resume_generation)
            return message

        async with contextlib.AsyncExitStack() as afterwards:
            await self._app(scope, pause_once_read, hold)
        for message in answer:
            await send(message)
