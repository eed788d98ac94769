"""Lets a signal end `vllm serve` while it starts, and while requests are running."""

from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.v1.engine import utils
from vllm.v1.engine.exceptions import EngineDeadError


def heed_signals_while_starting() -> None:
    """This can go when vLLM's `zmq_socket_ctx` stops swallowing `KeyboardInterrupt`."""
    usual_wait = utils.wait_for_engine_startup

    def wait(*arguments: Any, **options: Any) -> None:
        try:
            usual_wait(*arguments, **options)
        except KeyboardInterrupt:  # vLLM raises it for SIGTERM too.
            raise SystemExit("Stopped before the engine had started.") from None

    utils.wait_for_engine_startup = wait


class FailWhatIsLeft:
    """vLLM cancels the task that would tell them of the engine's end, and then waits for them.

    This can go when `AsyncLLM.shutdown` fails its requests.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" and (
            engine := getattr(scope["app"].state, "engine_client", None)
        ):
            engine.output_handler.add_done_callback(
                lambda _: engine.output_processor.propagate_error(EngineDeadError())
            )
        await self._app(scope, receive, send)
