"""vLLM's schedulers, with the additions that our worker needs."""

import weakref
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched import async_scheduler

from maxtext_vllm.adapters.vllm.kv_transfer.scheduling import MovesPages
from maxtext_vllm.adapters.vllm.kv_transfer.settings import CONNECTOR
from maxtext_vllm.adapters.vllm.media.scheduling import SchedulesMedia
from maxtext_vllm.adapters.vllm.structured_output.pacing import PacesGrammars
from maxtext_vllm.compat.vllm.engine.admission import CountsAdapters
from maxtext_vllm.compat.vllm.engine.checked_drafts import CountsCheckedDrafts
from maxtext_vllm.compat.vllm.engine.engine_core import worker_of
from maxtext_vllm.compat.vllm.engine.engine_threads import GuardsThreads
from maxtext_vllm.compat.vllm.engine.further_samples import SharesPrompts
from maxtext_vllm.compat.vllm.engine.grouped_pages import GroupsPages


class Scheduler(
    GuardsThreads,
    SchedulesMedia,
    MovesPages,
    CountsAdapters,
    CountsCheckedDrafts,
    SharesPrompts,
    PacesGrammars,
    GroupsPages,
):
    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        worker = worker_of(vllm_config)
        groups = worker.page_groups
        transfer = vllm_config.kv_transfer_config
        prefills = transfer and transfer.is_kv_producer and transfer.kv_connector == CONNECTOR
        # A page cannot be copied to another attention group, nor be offered before it is copied.
        shares = groups.groups == 1 and not prefills
        ours = {"page_groups": groups, "shares_prompts": shares, "media": worker.media_limits}
        super().__init__(vllm_config, *args, **kwargs, **ours)
        worker.link(weakref.proxy(self))
        # Only for a state that is kept must a recurrent model's steps end at certain tokens.
        keeps_states = self.cache_config.enable_prefix_caching or prefills
        self.need_mamba_block_aligned_split &= bool(keeps_states)


class AsyncScheduler(Scheduler, async_scheduler.AsyncScheduler):
    pass
