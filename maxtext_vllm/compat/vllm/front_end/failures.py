"""Gives the reason for a request's failure to its client.

vLLM's server answers a failed request with a bare 500. Its front end asserts that a pooling request
has a result, which one that fails or is aborted by a pause has not, and then answers nobody. This
can go when an engine's output can carry an error.
"""

from typing import Any

from vllm.exceptions import GenerationError, VLLMValidationError
from vllm.outputs import RequestError
from vllm.v1.engine import FinishReason
from vllm.v1.engine.output_processor import EMPTY_CPU_TENSOR, OutputProcessor

from maxtext_vllm.compat.patch import patch
from maxtext_vllm.compat.vllm.engine.failed_requests import BAD_REQUEST

_raises = False


def raise_failures() -> None:
    """Makes a failed request raise an error, for vLLM's commands.

    Without it, a program gets an output whose `finish_reason` is "error".
    """
    global _raises
    _raises = True


def report_failures() -> None:
    @patch(OutputProcessor, "process_outputs")
    def process(
        original: Any, self: Any, engine_core_outputs: list[Any], *args: Any, **kwargs: Any
    ) -> Any:
        failed = []
        for output in engine_core_outputs:
            if output.finished and (state := self.request_states.get(output.request_id)):
                if state.detokenizer is None and output.pooling_output is None:
                    output.pooling_output = EMPTY_CPU_TENSOR
                    failed.append((state, output.stop_reason or "The request was aborted."))
                elif output.finish_reason == FinishReason.ERROR and output.stop_reason:
                    failed.append((state, output.stop_reason))
        result = original(self, engine_core_outputs, *args, **kwargs)
        for state, reason in failed:
            if state.detokenizer is None:
                _pooled(state, result).error = RequestError("no_result", reason)
            elif _raises and state.queue is not None:
                state.queue.put(_error(reason))
        return result


def _pooled(state: Any, result: Any) -> Any:
    if state.queue is not None:
        return state.queue.output
    return next(each for each in result.request_outputs if each.request_id == state.external_req_id)


def _error(reason: str) -> Exception:
    """Returns an error at which `AsyncLLM.generate` aborts the request's other samples.

    It then raises the error that this one wraps, which gives the reason.
    """
    from vllm.v1.engine.async_llm import InputStreamError

    error: Exception = GenerationError(reason)
    if reason.startswith(BAD_REQUEST):
        error = VLLMValidationError(reason.removeprefix(BAD_REQUEST))
    wrapped: Exception = InputStreamError(error)
    return wrapped
