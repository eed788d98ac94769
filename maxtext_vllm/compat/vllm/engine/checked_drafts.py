"""Has vLLM's metrics count only the drafts that a step has checked.

Under async scheduling vLLM leaves room for the most drafts that a request may have, and takes any
that the worker does not make for rejected. This can go when a worker can say how many it made.
"""

import dataclasses
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput

from maxtext_vllm.compat.vllm.engine.failed_requests import OutputWithFailures


@dataclasses.dataclass
class OutputWithDrafts(OutputWithFailures):
    checked_drafts: dict[str, int] = dataclasses.field(default_factory=dict)


class CountsCheckedDrafts(Scheduler):
    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> Any:
        if isinstance(model_runner_output, OutputWithDrafts):
            scheduler_output.num_invalid_spec_tokens = {
                id_: len(room) - model_runner_output.checked_drafts.get(id_, 0)
                for id_, room in scheduler_output.scheduled_spec_decode_tokens.items()
            }
        return super().update_from_output(scheduler_output, model_runner_output)

    def make_spec_decoding_stats(self, stats: Any, **counts: Any) -> Any:
        """Leaves out a step with no drafts, which would lower the mean acceptance length."""
        unused = (counts["num_invalid_spec_tokens"] or {}).get(counts["request_id"])
        if unused == counts["num_draft_tokens"]:
            return stats
        return super().make_spec_decoding_stats(stats, **counts)
