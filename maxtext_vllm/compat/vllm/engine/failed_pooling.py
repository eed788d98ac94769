"""Lets a pooling request end with no result, as one that fails or is aborted by a pause does.

vLLM's front end asserts that there is one, and then answers nobody. This can go when it does not.
"""

from typing import Any

from maxtext_vllm.compat.patch import patch


def report_missing_results() -> None:
    from vllm.outputs import RequestError
    from vllm.v1.engine import output_processor

    nothing = output_processor.EMPTY_CPU_TENSOR

    @patch(output_processor.OutputProcessor, "process_outputs")
    def processing(
        process: Any, self: Any, engine_core_outputs: list[Any], *args: Any, **kwargs: Any
    ) -> Any:
        for output in engine_core_outputs:
            if output.finished and output.pooling_output is None:
                state = self.request_states.get(output.request_id)
                if state and state.detokenizer is None:
                    output.pooling_output = nothing
        return process(self, engine_core_outputs, *args, **kwargs)

    @patch(output_processor.RequestState, "make_request_output")
    def making(
        make: Any,
        self: Any,
        new_token_ids: Any,
        pooling_output: Any,
        finish_reason: Any,
        stop_reason: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        result = make(
            self, new_token_ids, pooling_output, finish_reason, stop_reason, *args, **kwargs
        )
        if result and pooling_output is nothing and not result.error:
            result.error = RequestError("no_result", stop_reason or "The request was aborted.")
        return result
