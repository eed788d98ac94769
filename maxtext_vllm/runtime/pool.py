"""The KV pool's arrays. Each device has its own pages, so the first axis is split over them all."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jaxtyping import Array, Int

from maxtext_vllm.backends.paged import Pages
from maxtext_vllm.runtime.layout import Layout
from maxtext_vllm.runtime.split import Split

type PageShapes = Sequence[tuple[jax.ShapeDtypeStruct, ...]]


def shapes(layout: Layout, page_shapes: PageShapes, pages: int) -> PageShapes:
    where, count = layout.split.sharding("devices"), pages * layout.mesh.size
    return jax.tree.map(
        lambda page: jax.ShapeDtypeStruct((count, *page.shape), page.dtype, sharding=where),
        page_shapes,
    )


def allocate(layout: Layout, page_shapes: PageShapes, pages: int) -> list[Pages]:
    return jax.tree.map(
        lambda array: _allocator(array, native=layout.native)(), shapes(layout, page_shapes, pages)
    )


@functools.cache
def _allocator(array: jax.ShapeDtypeStruct, *, native: bool) -> jax.stages.Wrapped:
    """With the CPU kernels nothing is written, so the host commits memory as pages are used."""

    def reserve() -> Array:
        if native:
            return jax.ffi.ffi_call("maxtext_reserve", array.update(sharding=None))()
        return jax.lax.empty(array.shape, array.dtype)

    return jax.jit(reserve, out_shardings=array.sharding)


@functools.cache
def page_copier(split: Split, formats: tuple[Any, ...]) -> jax.stages.Wrapped:
    def copy_page(pool: list[Pages], ends: Int[Array, "2"]) -> list[Pages]:
        return jax.tree.map(lambda array: array.at[ends[1]].set(array[ends[0]]), pool)

    spec = split.spec(("devices",))
    sharded = jax.shard_map(
        copy_page, mesh=split.mesh, in_specs=(spec, split.spec(())), out_specs=spec
    )
    where = list(formats) or split.sharding("devices")
    return jax.jit(sharded, donate_argnums=0, out_shardings=where)
