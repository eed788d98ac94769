"""Keeps a KV cache's pages in numbered slots of the host's memory, which is committed at once."""

import functools
import itertools
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Protocol

import jax
import numpy as np
from jaxtyping import Array, Int

from maxtext_vllm.backends.base import Backend
from maxtext_vllm.backends.paged import KVPages
from maxtext_vllm.compat.jax.ambient_mesh import no_ambient_mesh
from maxtext_vllm.runtime.kv_cache.host_pages import HostPage, PageCopier
from maxtext_vllm.runtime.kv_cache.pools import KVCache
from maxtext_vllm.runtime.sharding_plan import ShardingPlan

_COPIES_IN_A_CALL = 64


class OffloadedPages(Protocol):
    """Copies are queued among the devices' programs, and so take effect in order."""

    def store(self, pages: Sequence[int], slots: Sequence[int]) -> None: ...

    def load(self, pages: Sequence[int], slots: Sequence[int]) -> None: ...


def offloaded_pages(cache: KVCache, plan: ShardingPlan, slots: int) -> OffloadedPages:
    return (InPools if plan.on_cpu else InArrays)(cache, plan, slots)


class InArrays:
    """For an accelerator. A thread brings the pages over while the next steps run."""

    def __init__(self, cache: KVCache, plan: ShardingPlan, slots: int) -> None:
        self._copier = PageCopier(cache, plan)
        shape, leaves = (slots, len(plan.mesh.local_devices)), jax.tree.leaves(cache.layout.pools)
        self._memory = [np.ones((*shape, *leaf.shape), leaf.dtype) for leaf in leaves]
        self._kept: dict[int, Future[HostPage]] = {}

    def store(self, pages: Sequence[int], slots: Sequence[int]) -> None:
        targets = [[array[slot] for array in self._memory] for slot in slots]
        self._kept.update(zip(slots, self._copier.read(pages, into=targets), strict=True))

    def load(self, pages: Sequence[int], slots: Sequence[int]) -> None:
        self._copier.write(pages, [self._kept[slot].result() for slot in slots])


class InPools:
    """For a CPU, where a thread would take a core from the model, and copy each page twice."""

    def __init__(self, cache: KVCache, plan: ShardingPlan, slots: int) -> None:
        self._cache = cache
        self._plan = plan
        self._kept = KVCache(cache.layout, plan, Backend())
        self._kept.allocate(slots)

    def store(self, pages: Sequence[int], slots: Sequence[int]) -> None:
        self._copy(self._cache, pages, self._kept, slots)

    def load(self, pages: Sequence[int], slots: Sequence[int]) -> None:
        self._copy(self._kept, slots, self._cache, pages)

    @no_ambient_mesh()
    def _copy(
        self, source: KVCache, pages: Sequence[int], target: KVCache, places: Sequence[int]
    ) -> None:
        self._cache.ensure_allocated()
        for batch in itertools.batched(zip(pages, places, strict=True), _COPIES_IN_A_CALL):
            pairs = np.resize(np.array(batch, np.int32), (_COPIES_IN_A_CALL, 2))
            count = np.int32(len(batch))
            target.pools = _copier(self._plan)(target.pools, source.pools, pairs, count)


@functools.cache
def _copier(plan: ShardingPlan) -> jax.stages.Wrapped:
    def copy_across(
        target: list[KVPages], source: list[KVPages], pairs: Int[Array, "copies 2"], count: Array
    ) -> list[KVPages]:
        def one(index: Array, target: list[KVPages]) -> list[KVPages]:
            page, place = pairs[index]
            return jax.tree.map(lambda to, of: to.at[place].set(of[page]), target, source)

        copied: list[KVPages] = jax.lax.fori_loop(0, count, one, target)
        return copied

    spec, whole = plan.spec(("devices",)), plan.spec(())
    specs = spec, spec, whole, whole
    sharded = jax.shard_map(copy_across, mesh=plan.mesh, in_specs=specs, out_specs=spec)
    return jax.jit(sharded, donate_argnums=0, out_shardings=plan.sharding("devices"))
