"""Gives vLLM's one scheduler a supply of pages for each attention group.

Its KV cache manager has one pool, from which a request may get any page. This can go when it lets a
platform say which pages may go together.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import (
    FreeKVCacheBlockQueue,
    KVCacheBlock,
    make_block_hash_with_group_id,
)
from vllm.v1.request import Request

from maxtext_vllm.compat.patch import patch

# A request follows its cached prefix to a group that is fuller by up to so many times its length.
_PREFIX_WORTH = 2


class _FreePages:
    """In place of the pool's `FreeKVCacheBlockQueue`. Pages are taken from the `current` group."""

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


class _GroupedPages:
    def __init__(self, manager: KVCacheManager, groups: int, page_size: int) -> None:
        self._manager = manager
        self._pool = manager.block_pool
        self._groups = groups
        self._page_size = page_size
        self._homes: weakref.WeakKeyDictionary[Request, int] = weakref.WeakKeyDictionary()
        self.free = _grow(self._pool, groups)

    def get_computed_blocks(self, original: Any, request: Request) -> Any:
        """vLLM asks this of each request that has no pages, before it gives it any."""
        home = max(range(self._groups), key=lambda group: self._appeal(request, group))
        self._homes[request] = home
        with self._within(home):
            return original(request)

    def allocate_slots(self, original: Any, request: Request, *args: Any, **kwargs: Any) -> Any:
        with self._within(self._homes[request]):
            return original(request, *args, **kwargs)

    def get_cached_block(
        self, original: Any, block_hash: Any, kv_cache_group_ids: list[int]
    ) -> Any:
        keys = (make_block_hash_with_group_id(block_hash, id_) for id_ in kv_cache_group_ids)
        pages = list(map(self._cached_here, keys))
        return pages if all(pages) else None

    def _cached_here(self, key: Any) -> KVCacheBlock | None:
        found = self._pool.cached_block_hash_to_block._cache.get(key, {})
        copies = found.values() if isinstance(found, dict) else [found]
        return next((p for p in copies if self.free.group_of(p) == self.free.current), None)

    def _appeal(self, request: Request, group: int) -> tuple[bool, int]:
        cached = 0
        with self._within(group):
            room = self.free.num_free_blocks * self._page_size
            if self._manager.prefix_cache_lookup_enabled(request):
                find = self._manager.coordinator.find_longest_cache_hit
                _, cached, _ = find(request.block_hashes, request.num_tokens - 1)
        return room + cached >= request.num_tokens, room + _PREFIX_WORTH * cached

    @contextlib.contextmanager
    def _within(self, group: int) -> Iterator[None]:
        self.free.current = group
        try:
            yield
        finally:
            self.free.current = None


def _grow(pool: Any, groups: int) -> _FreePages:
    size = pool.num_gpu_blocks
    queues = [pool.free_block_queue]
    for first in range(size, groups * size, size):
        pages = [KVCacheBlock(number, pool=pool) for number in range(first, first + size)]
        pool.blocks += pages
        queues.append(FreeKVCacheBlockQueue(pages))
    pool.num_gpu_blocks = groups * size
    return _FreePages(queues, size)


def group_pages(manager: KVCacheManager, groups: int, page_size: int) -> None:
    """Before any request has come. The manager's own pages become the first group's."""
    grouped = _GroupedPages(manager, groups, page_size)
    manager.block_pool.free_block_queue = grouped.free
    patch(manager.block_pool, "get_cached_block")(grouped.get_cached_block)
    patch(manager, "get_computed_blocks")(grouped.get_computed_blocks)
    patch(manager, "allocate_slots")(grouped.allocate_slots)
