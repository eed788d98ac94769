"""vLLM's schedulers, with the additions that our worker needs."""

from vllm.v1.core.sched import async_scheduler

from maxtext_vllm.adapters.vllm.structured.pacing import PacesGrammars
from maxtext_vllm.compat.engine_threads import GuardsThreads
from maxtext_vllm.compat.failed_requests import FailsRequestsAlone


class Scheduler(GuardsThreads, FailsRequestsAlone, PacesGrammars):
    pass


class AsyncScheduler(Scheduler, async_scheduler.AsyncScheduler):
    pass
