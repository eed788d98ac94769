"""Copies pages between a KV cache and the host's memory, while the devices go on."""

import collections
import itertools
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np
from jaxtyping import Array

from maxtext_vllm.runtime.kv_cache.pools import KVCache
from maxtext_vllm.runtime.sharding_plan import ShardingPlan

type HostPage = list[np.ndarray]
"""One page of each of the pools' arrays. The first axis counts this host's devices."""

_MOST_IN_FLIGHT = 4  # Each call's copy takes device memory until the host has it.


class PageCopier:
    """A copy is queued among the devices' programs, so the next step may overwrite its source."""

    def __init__(self, cache: KVCache, plan: ShardingPlan) -> None:
        self._cache = cache
        self._plan = plan
        self._thread = ThreadPoolExecutor(1, "kv-to-host")
        self._in_flight: collections.deque[Future[HostPage]] = collections.deque()

    def read(self, pages: Sequence[int]) -> list[Future[HostPage]]:
        width, futures = self._cache.pages_in_a_call, []
        for batch in itertools.batched(pages, width):
            if len(self._in_flight) == _MOST_IN_FLIGHT:
                self._in_flight.popleft().result()
            arrays = jax.tree.leaves(self._cache.read_pages(_padded(batch, width)))
            whole = self._thread.submit(_on_host, arrays)
            futures += [self._thread.submit(_one, whole, i, width) for i in range(len(batch))]
            self._in_flight.append(futures[-1])
        return futures

    def write(self, pages: Sequence[int], contents: Sequence[HostPage]) -> None:
        self._cache.ensure_allocated()
        width, tree = self._cache.pages_in_a_call, jax.tree.structure(self._cache.pools)
        for batch in itertools.batched(zip(pages, contents, strict=True), width):
            numbers, hosts = zip(*_padded(batch, width), strict=True)
            arrays = [self._for_devices(each) for each in zip(*hosts, strict=True)]
            self._cache.write_pages(numbers, jax.tree.unflatten(tree, arrays))

    def warm_up(self) -> None:
        self.write([0], [self.read([0])[0].result()])

    def _for_devices(self, pages: Sequence[np.ndarray]) -> np.ndarray | Array:
        local = pages[0] if len(pages) == 1 else np.stack(pages, 1).reshape(-1, *pages[0].shape[1:])
        if self._plan.mesh.size == 1:
            return local
        return jax.make_array_from_process_local_data(self._plan.sharding("devices"), local)


def _padded[T](batch: Sequence[T], width: int) -> list[T]:
    return [*batch, *[batch[-1]] * (width - len(batch))]


def _on_host(arrays: list[Array]) -> list[np.ndarray]:
    if arrays[0].is_fully_addressable:
        return list(jax.device_get(arrays))
    shards = (sorted(a.addressable_shards, key=lambda s: s.index[0].start) for a in arrays)
    return [np.concatenate([shard.data for shard in own]) for own in shards]


def _one(whole: Future[list[np.ndarray]], index: int, width: int) -> HostPage:
    """Returns a page that keeps no other alive."""
    arrays = whole.result()
    return arrays if width == 1 else [array[index::width].copy() for array in arrays]
