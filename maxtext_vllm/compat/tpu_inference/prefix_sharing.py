"""Shares a page of the KV cache only from the step after the one that fills it.

vLLM shares it within that step, and tpu-inference's kernel may read a page before it has written
it. This can go when the kernel writes first, or vLLM waits a step.
"""

import functools
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler


class SharesPagesNextStep(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        manager = self.kv_cache_manager
        allocate = manager.allocate_slots

        @functools.wraps(allocate)
        def allocate_unshared(*args: Any, **kwargs: Any) -> Any:
            return allocate(*args, **kwargs | {"delay_cache_blocks": True})

        manager.allocate_slots = allocate_unshared

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        output = super().schedule(*args, **kwargs)
        for request in map(self.requests.get, output.num_scheduled_tokens):
            known = min(request.num_computed_tokens, request.num_tokens)
            self.kv_cache_manager.cache_blocks(request, known)
        return output
