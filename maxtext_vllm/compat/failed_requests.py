"""Fails a request whose logits are unusable, and no other.

This can go when vLLM gives a worker a way to end one request with an error.
"""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput


class FailsRequestsAlone(Scheduler):
    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> Any:
        # The requests in this set are finished with an error at the end of the update.
        self.grammar_compile_error_reqs.update(model_runner_output.num_nans_in_logits or ())
        return super().update_from_output(scheduler_output, model_runner_output)
