"""How `vllm serve` ends: on a signal at any time, and with the right status."""

import contextlib
import functools
from typing import Any

from vllm.v1.engine import utils
from vllm.v1.engine.exceptions import EngineDeadError

from maxtext_vllm.compat.patch import patch


def heed_signals_while_starting() -> None:
    """Makes a signal stop the server while its engine is starting.

    This can go when vLLM's `zmq_socket_ctx` stops swallowing `KeyboardInterrupt`.
    """

    @patch(utils, "wait_for_engine_startup")
    def wait(original: Any, *arguments: Any, **options: Any) -> None:
        try:
            original(*arguments, **options)
        except KeyboardInterrupt:  # vLLM raises it for SIGTERM too.
            raise SystemExit("Stopped before the engine had started.") from None


@functools.cache
def end_with_the_engine() -> None:
    """Fails the requests that are left, and exits with an error if the engine has died.

    vLLM cancels the task that would tell requests of the engine's end, and then waits for them. Its
    status is 0 after a death, at which no supervisor restarts it. This can go when it mends both.
    """
    from vllm.v1.engine.async_llm import AsyncLLM

    @patch(AsyncLLM, "shutdown")
    def shutdown(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        handler = getattr(self, "output_handler", None)  # It has none if it did not start.
        if handler is None or hasattr(self, "was_stopped"):
            original(self, *args, **kwargs)
            return
        self.was_stopped = True
        died = self.errored
        with contextlib.suppress(RuntimeError):  # The loop has closed, with its requests.
            handler.get_loop().call_soon_threadsafe(
                handler.add_done_callback,
                lambda _: self.output_processor.propagate_error(EngineDeadError()),
            )
        original(self, *args, **kwargs)
        if died:
            raise SystemExit("The engine died. The log above gives the cause, if it left one.")
