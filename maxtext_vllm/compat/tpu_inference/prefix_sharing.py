"""Shares a page of the KV cache only from the step after the one that fills it.

vLLM shares it within that step, and tpu-inference's kernel may read a page before it has written
it. This can go when the kernel writes first, or vLLM waits a step.
"""

from typing import Any

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler


class _DelayingManager(KVCacheManager):
    """Takes over from the manager that the scheduler has made, before any request has come."""

    def __init__(self, made: KVCacheManager) -> None:
        self.__dict__ = dict(vars(made))

    def allocate_slots(self, *args: Any, **kwargs: Any) -> Any:
        return super().allocate_slots(*args, **kwargs | {"delay_cache_blocks": True})


class SharesPagesNextStep(Scheduler):
    kv_cache_manager: KVCacheManager

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.kv_cache_manager = _DelayingManager(self.kv_cache_manager)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        output = super().schedule(*args, **kwargs)
        for request in map(self.requests.get, output.num_scheduled_tokens):
            known = min(request.num_computed_tokens, request.num_tokens)
            self.kv_cache_manager.cache_blocks(request, known)
        return output
