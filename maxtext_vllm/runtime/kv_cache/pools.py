"""The KV cache's arrays. Each device has its own pages, so the first axis is split over all."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int

from maxtext_vllm.backends.base import Backend
from maxtext_vllm.backends.paged import KVPages
from maxtext_vllm.runtime.kv_cache.cache_layout import CacheLayout
from maxtext_vllm.runtime.sharding_plan import ShardingPlan

# An accelerator copies this many pages in one call, or fewer if they would take more bytes.
_MOST_COPIES = 32
_MOST_COPIED_BYTES = 32 << 20


class KVCache:
    """Owns the cache's arrays. `pools` is empty until a step needs it, and after `free`."""

    def __init__(self, layout: CacheLayout, plan: ShardingPlan, backend: Backend) -> None:
        self.layout = layout
        self._plan = plan
        self._backend = backend
        self.num_pages = 0
        self.pools: list[KVPages] = []
        self.formats: tuple[Any, ...] = ()  # How each pool lies in memory, if not as by default.

    @property
    def page_bytes(self) -> int:
        """Returns the bytes that one page number takes on each device."""
        return self.layout.page_bytes

    def shapes(self, num_pages: int) -> list[KVPages]:
        sharding = self._plan.sharding("devices")
        count = num_pages * self._plan.mesh.size
        return jax.tree.map(
            lambda page: jax.ShapeDtypeStruct((count, *page.shape), page.dtype, sharding=sharding),
            list(self.layout.pools),
        )

    def allocate(self, num_pages: int) -> None:
        self.free()
        self.num_pages = num_pages
        self.pools = jax.tree.map(
            lambda array: _allocator(array, self._backend)(), self.shapes(num_pages)
        )

    def ensure_allocated(self) -> None:
        if not self.pools:
            self.allocate(self.num_pages)

    def free(self) -> None:
        self.pools = []

    def copy_page(self, source: int, target: int) -> None:
        self.copy_pages([(source, target)], width=1)

    def copy_pages(self, copies: Sequence[tuple[int, int]], width: int | None = None) -> None:
        """Copies each source page to its target, as if one after another.

        A call of the program makes `width` copies. A cache that has been freed has none to make.
        """
        width = width or self.pages_in_a_call
        for batch in _independent(copies, width) if self.pools else ():
            pages = np.array(batch + batch[-1:] * (width - len(batch)), np.int32)
            self.pools = _page_copier(self._plan, self.formats)(self.pools, pages)

    @property
    def pages_in_a_call(self) -> int:
        if self._plan.on_cpu:  # There a call costs less than the padding would.
            return 1
        return max(1, min(_MOST_COPIES, _MOST_COPIED_BYTES // self.page_bytes))

    def read_page(self, page: int) -> list[KVPages]:
        """Returns a copy of one page of every pool. The copy stays on the devices."""
        copy: list[KVPages] = _page_reader(self._plan)(self.pools, np.int32(page))
        return copy

    def write_pages(self, pages: Sequence[int], copy: list[KVPages]) -> None:
        writer = _page_writer(self._plan, self.formats)
        self.pools = writer(self.pools, np.array(pages, np.int32), copy)


def _independent(copies: Sequence[tuple[int, int]], most: int) -> Iterator[list[tuple[int, int]]]:
    """Splits copies into ordered batches, in which none touches an earlier one's target."""
    batch: list[tuple[int, int]] = []
    for copy in copies:
        if len(batch) == most or any(target in copy for _, target in batch):
            yield batch
            batch = []
        batch.append(copy)
    if batch:
        yield batch


@functools.cache
def _allocator(array: jax.ShapeDtypeStruct, backend: Backend) -> jax.stages.Wrapped:
    def reserve() -> Array:
        return backend.empty(array.shape, array.dtype)

    return jax.jit(reserve, out_shardings=array.sharding)


@functools.cache
def _page_copier(plan: ShardingPlan, formats: tuple[Any, ...]) -> jax.stages.Wrapped:
    def copy_pages(pools: list[KVPages], pages: Int[Array, "copies 2"]) -> list[KVPages]:
        sources, targets = pages[0] if len(pages) == 1 else pages.T
        return jax.tree.map(lambda array: array.at[targets].set(array[sources]), pools)

    spec = plan.spec(("devices",))
    sharded = jax.shard_map(
        copy_pages, mesh=plan.mesh, in_specs=(spec, plan.spec(())), out_specs=spec
    )
    shardings = list(formats) or plan.sharding("devices")
    return jax.jit(sharded, donate_argnums=0, out_shardings=shardings)


@functools.cache
def _page_reader(plan: ShardingPlan) -> jax.stages.Wrapped:
    def read_page(pools: list[KVPages], page: Array) -> list[KVPages]:
        return jax.tree.map(lambda array: array[page][None], pools)

    spec = plan.spec(("devices",))
    specs = spec, plan.spec(())
    return jax.jit(jax.shard_map(read_page, mesh=plan.mesh, in_specs=specs, out_specs=spec))


@functools.cache
def _page_writer(plan: ShardingPlan, formats: tuple[Any, ...]) -> jax.stages.Wrapped:
    def write_pages(pools: list[KVPages], pages: Array, copy: list[KVPages]) -> list[KVPages]:
        if len(pages) == 1:
            return jax.tree.map(lambda array, new: array.at[pages[0]].set(new[0]), pools, copy)
        return jax.tree.map(lambda array, new: array.at[pages].set(new), pools, copy)

    spec = plan.spec(("devices",))
    specs = spec, plan.spec(()), spec
    sharded = jax.shard_map(write_pages, mesh=plan.mesh, in_specs=specs, out_specs=spec)
    shardings = list(formats) or plan.sharding("devices")
    return jax.jit(sharded, donate_argnums=0, out_shardings=shardings)
