"""Lets a page leave the prefix cache while it is being offloaded, as a failed request's pages do.

This can go when vLLM's `SimpleCPUOffloadScheduler` no longer asserts that it has stayed.
"""

import itertools
from typing import Any

from vllm.v1.simple_kv_offload.manager import SimpleCPUOffloadScheduler, TransferMeta


def skip_evicted_pages(manager: SimpleCPUOffloadScheduler) -> None:
    complete = manager._process_store_completion

    def complete_cached(pages: list[int], slots: list[int], events: Any = None) -> None:
        cached = [manager._gpu_block_pool.blocks[page].block_hash is not None for page in pages]
        evicted = [not each for each in cached]
        lost = (list(itertools.compress(each, evicted)) for each in (pages, slots))
        manager._release_transfer_refs(TransferMeta(*lost))
        complete(*(x and list(itertools.compress(x, cached)) for x in (pages, slots, events)))

    manager._process_store_completion = complete_cached
