"""Lets a signal end `vllm serve` while it starts, while requests run, and on all its hosts."""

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


def let_engines_say_goodbye() -> None:
    """By default vLLM kills an engine at once, which its other hosts would take for a crash.

    This can go when vLLM gives every platform the few seconds that it gives ROCm.
    """

    def timeout(for_requests: float | None, for_the_process: float | None) -> float | None:
        return None if for_requests == for_the_process == 0 else for_the_process

    utils.get_engine_process_shutdown_timeout = timeout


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
