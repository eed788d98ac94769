"""Orders the rows of the grammar masks by request id, as tpu-inference's runner assumes.

This can go when the runner takes them in the order of `structured_output_request_ids`.
"""

import dataclasses

from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler


class SortsGrammarMasks(Scheduler):
    def get_grammar_bitmask(self, scheduler_output: SchedulerOutput) -> GrammarOutput | None:
        counts = dict(sorted(scheduler_output.num_scheduled_tokens.items()))
        ordered = dataclasses.replace(scheduler_output, num_scheduled_tokens=counts)
        return super().get_grammar_bitmask(ordered)
