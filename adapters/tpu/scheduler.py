"""vLLM's schedulers, with two guarantees that tpu-inference's runner needs and vLLM does not give.

Each can go when the runner no longer does.
"""

import dataclasses
import functools
from typing import Any

from vllm.v1.core.sched import async_scheduler, scheduler
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput


class Scheduler(scheduler.Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        manager = self.kv_cache_manager
        allocate = manager.allocate_slots

        @functools.wraps(allocate)
        def allocate_unshared(*args: Any, **kwargs: Any) -> Any:
            return allocate(*args, **kwargs | {"delay_cache_blocks": True})

        manager.allocate_slots = allocate_unshared

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        """A page is shared only from the next step on: the kernel may read before it writes."""
        output = super().schedule(*args, **kwargs)
        for request in map(self.requests.get, output.num_scheduled_tokens):
            known = min(request.num_computed_tokens, request.num_tokens)
            self.kv_cache_manager.cache_blocks(request, known)
        return output

    def get_grammar_bitmask(self, scheduler_output: SchedulerOutput) -> GrammarOutput | None:
        """The runner takes the masks' rows to be in the order of their requests' sorted ids."""
        counts = dict(sorted(scheduler_output.num_scheduled_tokens.items()))
        ordered = dataclasses.replace(scheduler_output, num_scheduled_tokens=counts)
        return super().get_grammar_bitmask(ordered)


class AsyncScheduler(Scheduler, async_scheduler.AsyncScheduler):
    pass
