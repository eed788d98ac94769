"""vLLM's schedulers, with the additions that our worker needs."""

from typing import Any

from vllm.v1.core.sched import async_scheduler

from maxtext_vllm.adapters.vllm.structured_output.pacing import PacesGrammars
from maxtext_vllm.compat.vllm.engine.admission import CountsAdapters, RefusesWhatCannotRun
from maxtext_vllm.compat.vllm.engine.engine_threads import GuardsThreads


class Scheduler(GuardsThreads, RefusesWhatCannotRun, CountsAdapters, PacesGrammars):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Only for the prefix cache must a recurrent model's steps end where its pages do.
        self.need_mamba_block_aligned_split &= self.cache_config.enable_prefix_caching


class AsyncScheduler(Scheduler, async_scheduler.AsyncScheduler):
    pass
