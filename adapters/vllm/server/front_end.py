"""What the server and `run-batch` both set up, once they have an engine."""

from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from maxtext_vllm.compat.vllm.engine import failed_requests
from maxtext_vllm.compat.vllm.front_end import tool_calls, weight_versions
from maxtext_vllm.compat.vllm.processes import stopping


def prepare(engine: Any) -> None:
    """`engine` is vLLM's `AsyncLLM`. `vllm launch render` has none."""
    tool_calls.enforce_schemas()
    if engine is not None:
        failed_requests.report_failures(engine)
        stopping.fail_what_is_left(engine)
        weight_versions.change_version_with_weights(engine)
        stopping.exit_with_error_if_dead(engine)


class Prepares:
    """Middleware, since that alone reaches each of the API server's processes."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            state = scope["app"].state
            prepare(state.engine_client)
            if state.engine_client is not None:
                failed_requests.report_bad_adapters(state.openai_serving_models)
        await self._app(scope, receive, send)
