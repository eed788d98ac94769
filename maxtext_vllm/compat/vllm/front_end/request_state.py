"""vLLM's record of a request in its front end, with our detokenizers and with reasons for failures.

vLLM's server answers a failed request with a bare 500. It gives an aborted pooling request an empty
result. At one that ends in the engine with no result it fails an assertion, and then answers
nobody. This can go when an engine's output can carry an error, and `detokenizer.py` has gone.
"""

from typing import Any

from vllm.exceptions import GenerationError, VLLMValidationError
from vllm.outputs import RequestError
from vllm.v1.engine import FinishReason, output_processor
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from maxtext_vllm.compat.patch import replace
from maxtext_vllm.compat.vllm.engine.failed_requests import BAD_REQUEST
from maxtext_vllm.compat.vllm.front_end.detokenizer import detokenizer_for

_raises = False


def raise_failures() -> None:
    """Makes a failed request raise an error, for vLLM's commands.

    Without it, a program gets an output whose `finish_reason` is "error".
    """
    global _raises
    _raises = True


def install() -> None:
    replace(output_processor, "RequestState", _RequestState)


class _NoLogprobs:
    def update_from_output(self, output: Any) -> None:
        """A pooling request has none."""


class _RequestState(output_processor.RequestState):
    @classmethod
    def from_new_request(cls, tokenizer: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        state = super().from_new_request(tokenizer, request, *args, **kwargs)
        if params := request.sampling_params:
            state.detokenizer = detokenizer_for(tokenizer if params.detokenize else None, request)
        else:  # vLLM takes an output with no result for a generation's, and uses these two.
            state.detokenizer = IncrementalDetokenizer()
            state.logprobs_processor = _NoLogprobs()
        return state

    def make_request_output(
        self,
        new_token_ids: list[int],
        pooling_output: Any,
        finish_reason: Any,
        stop_reason: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if isinstance(self.logprobs_processor, _NoLogprobs) and pooling_output is None:
            if finish_reason is None:
                return None
            pooling_output = output_processor.EMPTY_CPU_TENSOR
            kwargs["error"] = RequestError("no_result", stop_reason or "The request was aborted.")
        elif _raises and self.queue and finish_reason == FinishReason.ERROR and stop_reason:
            self.queue.put(_error(stop_reason))
        return super().make_request_output(
            new_token_ids, pooling_output, finish_reason, stop_reason, *args, **kwargs
        )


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
