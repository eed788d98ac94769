"""Fails one request, with a reason.

vLLM ends a request with an error only for a few causes of its own, and answers each with a bare
500. The reason travels as the request's `stop_reason`. This can go when vLLM gives a worker a way
to end one request with an error of its choice.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import FinishReason
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from maxtext_vllm.errors import ConfigError, WeightsError

BAD_REQUEST = "Bad request: "


@dataclasses.dataclass
class OutputWithFailures(ModelRunnerOutput):
    """A step's output, with a reason for each request that fails.

    A reason starts with `BAD_REQUEST` if the fault is the client's.
    """

    failures: dict[str, str] = dataclasses.field(default_factory=dict)


@contextlib.contextmanager
def blaming_the_caller() -> Iterator[None]:
    """Marks an error's text, which is all that reaches the front end, so that it answers 400."""
    try:
        yield
    except (ConfigError, WeightsError) as error:
        raise type(error)(f"{BAD_REQUEST}{error}") from None


def blame_client(request: Request, reason: str) -> None:
    request.stop_reason = BAD_REQUEST + reason


class FailsRequestsAlone(Scheduler):
    def refuse(self, request: Request, reason: str) -> None:
        """Fails a waiting request at the end of the next step, in which it takes no part."""
        blame_client(request, reason)
        self.grammar_compile_error_reqs.add(request.request_id)

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        refused = str(request.stop_reason).startswith(BAD_REQUEST)
        return not refused and bool(super()._handle_blocked_waiting_request(request))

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
        """Evicts the request's pages from the prefix cache, since they may hold NaN."""
        groups = self.kv_cache_manager.get_block_ids(request_id)
        self.kv_cache_manager.evict_blocks({page for group in groups for page in group})
