"""Gives vLLM's one scheduler a supply of pages for each attention group.

Its KV cache manager has one pool, from which a request may get any page. This can go when it lets a
platform say which pages may go together.
"""

import contextlib
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from vllm.v1.core import kv_cache_coordinator
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import (
    FreeKVCacheBlockQueue,
    KVCacheBlock,
    make_block_hash_with_group_id,
)
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from maxtext_vllm.compat.patch import patched

# A request follows its cached prefix to a group that is fuller by up to so many times its length.
_PREFIX_WORTH = 2


class PageGroups(NamedTuple):
    groups: int
    page_size: int


class _FreePages:
    """Stands in for the pool's `FreeKVCacheBlockQueue`. Pages come from the `current` group."""

    def __init__(self, queues: list[FreeKVCacheBlockQueue], pages_in_each: int) -> None:
        self._queues = queues
        self._pages_in_each = pages_in_each
        self.current: int | None = None

    def group_of(self, page: KVCacheBlock) -> int:
        return int(page.block_id // self._pages_in_each)

    @property
    def num_free_blocks(self) -> int:
        queues = self._queues if self.current is None else [self._queues[self.current]]
        return sum(queue.num_free_blocks for queue in queues)

    def popleft_n(self, count: int) -> Any:
        assert self.current is not None, "pages are taken for no request"
        return self._queues[self.current].popleft_n(count)

    def remove(self, page: KVCacheBlock) -> None:
        assert self.group_of(page) == self.current, "a prefix hit in another group"
        self._queues[self.group_of(page)].remove(page)

    def prepend_n(self, pages: list[KVCacheBlock]) -> None:
        for page in reversed(pages):
            self._queues[self.group_of(page)].prepend_n([page])

    def append_n(self, pages: list[KVCacheBlock]) -> None:
        for page in pages:
            self._queues[self.group_of(page)].append(page)


class _GroupedPool(BlockPool):
    """A pool with pages for each group. Those that vLLM itself makes are the first group's."""

    def __init__(self, groups: int, **options: Any) -> None:
        super().__init__(**options)
        size = options["num_gpu_blocks"]
        queues = [self.free_block_queue]  # type: ignore[has-type]
        for first in range(size, groups * size, size):
            pages = [KVCacheBlock(number, pool=self) for number in range(first, first + size)]
            self.blocks += pages
            queues.append(FreeKVCacheBlockQueue(pages))
        self.num_gpu_blocks = groups * size
        self.free_block_queue = _FreePages(queues, size)

    def get_cached_block(self, block_hash: Any, kv_cache_group_ids: list[int]) -> Any:
        keys = (make_block_hash_with_group_id(block_hash, id_) for id_ in kv_cache_group_ids)
        pages = list(map(self._cached_here, keys))
        return pages if all(pages) else None

    def _cached_here(self, key: Any) -> KVCacheBlock | None:
        found = self.cached_block_hash_to_block._cache.get(key, {})
        copies = found.values() if isinstance(found, dict) else [found]
        free = self.free_block_queue
        return next((page for page in copies if free.group_of(page) == free.current), None)


class _GroupedManager(KVCacheManager):
    """Takes over from the manager that the scheduler has made, before any request has come."""

    def __init__(self, made: KVCacheManager, groups: PageGroups) -> None:
        self.__dict__ = dict(vars(made))
        self._groups = groups
        self._free: _FreePages = self.block_pool.free_block_queue
        self._homes: weakref.WeakKeyDictionary[Request, int] = weakref.WeakKeyDictionary()

    def get_computed_blocks(self, request: Request) -> Any:
        """Chooses the request's group, and returns the prefix that is cached there.

        vLLM calls this for each request that has no pages, before it gives it any.
        """
        home = max(range(self._groups.groups), key=lambda group: self._appeal(request, group))
        self._homes[request] = home
        with self._within(home):
            return super().get_computed_blocks(request)

    def allocate_slots(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        with self._within(self._homes[request]):
            return super().allocate_slots(request, *args, **kwargs)

    def _appeal(self, request: Request, group: int) -> tuple[bool, int]:
        cached = 0
        with self._within(group):
            room = self._free.num_free_blocks * self._groups.page_size
            if self.prefix_cache_lookup_enabled(request):
                find = self.coordinator.find_longest_cache_hit
                _, cached, _ = find(request.block_hashes, request.num_tokens - 1)
        return room + cached >= request.num_tokens, room + _PREFIX_WORTH * cached

    @contextlib.contextmanager
    def _within(self, group: int) -> Iterator[None]:
        self._free.current = group
        try:
            yield
        finally:
            self._free.current = None


class GroupsPages(Scheduler):
    kv_cache_manager: KVCacheManager

    def __init__(self, *args: Any, page_groups: PageGroups, **kwargs: Any) -> None:
        if page_groups.groups == 1:
            super().__init__(*args, **kwargs)
            return
        with patched(kv_cache_coordinator, "BlockPool", partial(_GroupedPool, page_groups.groups)):
            super().__init__(*args, **kwargs)
        self.kv_cache_manager = _GroupedManager(self.kv_cache_manager, page_groups)
