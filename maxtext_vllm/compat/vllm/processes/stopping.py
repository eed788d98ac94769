"""How `vllm serve` ends: on a signal at any time, on all its hosts, and with the right status."""

import functools
from typing import Any

from vllm.v1.engine import utils
from vllm.v1.engine.exceptions import EngineDeadError

from maxtext_vllm.compat.patch import patch


def heed_signals_while_starting() -> None:
    """This can go when vLLM's `zmq_socket_ctx` stops swallowing `KeyboardInterrupt`."""

    @patch(utils, "wait_for_engine_startup")
    def wait(original: Any, *arguments: Any, **options: Any) -> None:
        try:
            original(*arguments, **options)
        except KeyboardInterrupt:  # vLLM raises it for SIGTERM too.
            raise SystemExit("Stopped before the engine had started.") from None


@functools.cache
def let_engines_say_goodbye() -> None:
    """By default vLLM kills an engine at once, which its other hosts would take for a crash.

    This can go when vLLM gives every platform the few seconds that it gives ROCm.
    """

    @patch(utils, "get_engine_process_shutdown_timeout")
    def timeout(
        original: Any, for_requests: float | None, for_the_process: float | None
    ) -> float | None:
        return None if for_requests == for_the_process == 0 else for_the_process


def fail_what_is_left(engine: Any) -> None:
    """vLLM cancels the task that would tell requests of the engine's end, and then waits for them.

    This can go when `AsyncLLM.shutdown` fails its requests.
    """
    engine.output_handler.add_done_callback(
        lambda _: engine.output_processor.propagate_error(EngineDeadError())
    )


def exit_with_error_if_dead(engine: Any) -> None:
    """A supervisor restarts a server that fails. This can go when vLLM's status is not 0 then."""

    @patch(engine, "shutdown")
    def shutdown(original: Any, *args: Any, **kwargs: Any) -> None:
        del engine.shutdown  # Later calls find an engine that the first has stopped.
        died = engine.errored
        original(*args, **kwargs)
        if died:
            raise SystemExit("The engine died. The log above gives the cause, if it left one.")
