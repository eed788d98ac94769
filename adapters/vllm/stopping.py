"""Lets `vllm serve` exit while requests are running."""

from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.v1.engine.exceptions import EngineDeadError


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
