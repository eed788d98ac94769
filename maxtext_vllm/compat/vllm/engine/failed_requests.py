"""Fails one request with a reason, and gives that reason to its client.

vLLM ends a request with an error only for a few causes of its own, and answers each with a bare
500. The reason travels as the request's `stop_reason`. This can go when vLLM gives a worker a way
to end one request with an error of its choice.
"""

import dataclasses
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from vllm.exceptions import GenerationError, VLLMValidationError
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import FinishReason
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from maxtext_vllm.compat.patch import patch

BAD_REQUEST = "Bad request: "


@dataclasses.dataclass
class OutputWithFailures(ModelRunnerOutput):
    """A reason for each request that fails. It starts with `BAD_REQUEST` if it is the client's."""

    failures: dict[str, str] = dataclasses.field(default_factory=dict)


def blame_client(request: Request, reason: str) -> None:
    request.stop_reason = BAD_REQUEST + reason


class FailsRequestsAlone(Scheduler):
    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> Any:
        # The requests in this set are finished with an error at the end of the update.
        failing = self.grammar_compile_error_reqs
        for id_, reason in getattr(model_runner_output, "failures", {}).items():
            if request := self.requests.get(id_):
                failing.add(id_)
                request.stop_reason = request.stop_reason or reason
                if not reason.startswith(BAD_REQUEST):
                    self._uncache_pages(id_)
        reasons = {id_: self.requests[id_].stop_reason for id_ in failing if id_ in self.requests}
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        for client in outputs.values() if reasons else ():
            for output in client.outputs:
                if output.finish_reason == FinishReason.ERROR:
                    output.stop_reason = reasons.get(output.request_id, output.stop_reason)
        return outputs

    def _uncache_pages(self, request_id: str) -> None:
        """They may hold NaN."""
        groups = self.kv_cache_manager.get_block_ids(request_id)
        self.kv_cache_manager.evict_blocks({page for group in groups for page in group})


def report_failures(engine: Any) -> None:
    """Every route reaches the worker through one of these methods of vLLM's `AsyncLLM`."""

    @patch(engine, "generate")
    def generate(original: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        return _raising(original(*args, **kwargs))

    @patch(engine, "collective_rpc")
    async def call(original: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return await original(*args, **kwargs)
        except Exception as error:
            if reason := str(error).partition(BAD_REQUEST)[2]:
                raise VLLMValidationError(reason) from None
            raise


def report_bad_adapters(serving_models: Any) -> None:
    @patch(serving_models, "load_lora_adapter")
    async def load(original: Any, *args: Any, **kwargs: Any) -> Any:
        answer = await original(*args, **kwargs)
        error = getattr(answer, "error", None)
        if error and (reason := error.message.partition(BAD_REQUEST)[2]):
            error.message = reason
            error.type = "BadRequestError"
            error.code = 400
        return answer


async def _raising(results: Any) -> AsyncIterator[Any]:
    async with aclosing(results):  # Closing it aborts the request's other samples.
        async for result in results:
            for output in result.outputs:
                if output.finish_reason == "error" and isinstance(output.stop_reason, str):
                    raise _error(output.stop_reason)
            yield result


def _error(reason: str) -> Exception:
    if reason.startswith(BAD_REQUEST):
        return VLLMValidationError(reason.removeprefix(BAD_REQUEST))
    return GenerationError(reason)
