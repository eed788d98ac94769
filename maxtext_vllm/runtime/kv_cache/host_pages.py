"""Copies pages between a KV cache and the host's memory, while the devices go on."""

import collections
import functools
import itertools
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from maxtext_vllm.compat.jax.ambient_mesh import no_ambient_mesh
from maxtext_vllm.runtime.kv_cache.pools import KVCache
from maxtext_vllm.runtime.sharding_plan import ShardingPlan

type HostPage = list[np.ndarray]
"""One page of each of the pools' arrays. The first axis counts this host's devices."""

type _Alike = tuple[tuple[int, ...], ...]  # The indices of the arrays of each shape and dtype.

_MOST_IN_FLIGHT = 4  # Each call's copy takes device memory until the host has it.


class PageCopier:
    """A copy is queued among the devices' programs, so the next step may overwrite its source."""

    def __init__(self, cache: KVCache, plan: ShardingPlan) -> None:
        self._cache = cache
        self._plan = plan
        alike = collections.defaultdict(list)
        for index, array in enumerate(jax.tree.leaves(cache.layout.pools)):
            alike[array].append(index)
        self._alike = tuple(map(tuple, alike.values()))
        self._thread = ThreadPoolExecutor(1, "kv-to-host")
        self._in_flight: collections.deque[Future[HostPage]] = collections.deque()

    @no_ambient_mesh()
    def read(self, pages: Sequence[int], into: Sequence[HostPage] = ()) -> list[Future[HostPage]]:
        width, futures, targets = self._cache.pages_in_a_call, [], iter(into)
        for batch in itertools.batched(pages, width):
            if len(self._in_flight) == _MOST_IN_FLIGHT:
                self._in_flight.popleft().result()
            numbers = np.array(_padded(batch, width), np.int32)
            stacks = _reader(self._plan, self._alike)(jax.tree.leaves(self._cache.pools), numbers)
            whole = self._thread.submit(_on_host, stacks, self._alike)
            for index in range(len(batch)):
                own = slice(index, None, width)
                futures.append(self._thread.submit(_one, whole, own, next(targets, None)))
            self._in_flight.append(futures[-1])
        return futures

    @no_ambient_mesh()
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


@functools.cache
def _reader(plan: ShardingPlan, alike: _Alike) -> jax.stages.Wrapped:
    """Returns a program that stacks the pages of like arrays, since each result has its cost."""

    def read_stacks(arrays: list[Array], pages: Array) -> list[Array]:
        return [jnp.stack([arrays[i][pages] for i in indices], axis=1) for indices in alike]

    spec = plan.spec(("devices",))
    specs = spec, plan.spec(())
    return jax.jit(jax.shard_map(read_stacks, mesh=plan.mesh, in_specs=specs, out_specs=spec))


def _on_host(stacks: list[Array], alike: _Alike) -> list[np.ndarray]:
    pairs = zip(_own_shards(stacks), alike, strict=True)
    arrays = {i: stack[:, n] for stack, indices in pairs for n, i in enumerate(indices)}
    return [arrays[index] for index in sorted(arrays)]


def _own_shards(arrays: list[Array]) -> list[np.ndarray]:
    if arrays[0].is_fully_addressable:
        return list(jax.device_get(arrays))
    shards = (sorted(a.addressable_shards, key=lambda s: s.index[0].start) for a in arrays)
    return [np.concatenate([shard.data for shard in own]) for own in shards]


def _one(whole: Future[list[np.ndarray]], own: slice, into: HostPage | None) -> HostPage:
    """Returns a page that keeps no other alive."""
    if into is None:
        return [array[own].copy() for array in whole.result()]
    for target, array in zip(into, whole.result(), strict=True):
        target[...] = array[own]
    return into
