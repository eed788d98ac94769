"""The KV cache's arrays. Each device has its own pages, so the first axis is split over all."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int

from maxtext_vllm.backends.base import Backend
from maxtext_vllm.backends.paged import KVPages
from maxtext_vllm.runtime.sharding_plan import ShardingPlan


class KVCache:
    """`layers` is empty until the first step that needs it, and after `free`."""

    def __init__(self, page: Sequence[KVPages], plan: ShardingPlan, backend: Backend) -> None:
        self._page = list(page)
        self._plan = plan
        self._backend = backend
        self.num_pages = 0
        self.layers: list[KVPages] = []
        self.formats: tuple[Any, ...] = ()  # How each layer lies in memory, if not as by default.

    @property
    def page_bytes(self) -> int:
        """One page in every layer, on each device."""
        return sum(math.prod(a.shape) * a.dtype.itemsize for a in jax.tree.leaves(self._page))

    def shapes(self, num_pages: int) -> list[KVPages]:
        sharding = self._plan.sharding("devices")
        count = num_pages * self._plan.mesh.size
        return jax.tree.map(
            lambda page: jax.ShapeDtypeStruct((count, *page.shape), page.dtype, sharding=sharding),
            self._page,
        )

    def allocate(self, num_pages: int) -> None:
        self.free()
        self.num_pages = num_pages
        self.layers = jax.tree.map(
            lambda array: _allocator(array, self._backend)(), self.shapes(num_pages)
        )

    def ensure_allocated(self) -> None:
        if not self.layers:
            self.allocate(self.num_pages)

    def free(self) -> None:
        self.layers = []

    def copy_page(self, source: int, target: int) -> None:
        pages = np.array([source, target], np.int32)
        self.layers = _page_copier(self._plan, self.formats)(self.layers, pages)


@functools.cache
def _allocator(array: jax.ShapeDtypeStruct, backend: Backend) -> jax.stages.Wrapped:
    def reserve() -> Array:
        return backend.empty(array.shape, array.dtype)

    return jax.jit(reserve, out_shardings=array.sharding)


@functools.cache
def _page_copier(plan: ShardingPlan, formats: tuple[Any, ...]) -> jax.stages.Wrapped:
    def copy_page(layers: list[KVPages], pages: Int[Array, "2"]) -> list[KVPages]:
        return jax.tree.map(lambda array: array.at[pages[1]].set(array[pages[0]]), layers)

    spec = plan.spec(("devices",))
    sharded = jax.shard_map(
        copy_page, mesh=plan.mesh, in_specs=(spec, plan.spec(())), out_specs=spec
    )
    shardings = list(formats) or plan.sharding("devices")
    return jax.jit(sharded, donate_argnums=0, out_shardings=shardings)
