"""A page as bytes that do not depend on the sharding or the kernel: each layer's heads in turn.

A kernel's `by_head` is given the offsets of a page's bytes, and puts them in that order. One that
has none keeps its own order, and so fits only a cache of the same shapes.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from maxtext_vllm.backends.paged import KVPages
from maxtext_vllm.model.architecture import AttentionConfig, ModelConfig
from maxtext_vllm.runtime.kv_cache.cache_layout import CacheLayout, nbytes
from maxtext_vllm.runtime.kv_cache.host_pages import HostPage
from maxtext_vllm.runtime.sharding_plan import ShardingPlan


class _Part(NamedTuple):
    """What one layer keeps in a page. Device `d` has the share `shares[d]` of it."""

    pool: int
    shares: np.ndarray
    unit: np.dtype  # The longest run of bytes that always stays together.
    order: np.ndarray  # A share's units.
    heads: int

    @property
    def size(self) -> int:
        return int(self.shares.max() + 1) * len(self.order) * self.unit.itemsize


class PortablePages:
    def __init__(self, config: ModelConfig, plan: ShardingPlan, layout: CacheLayout) -> None:
        self._layout = layout
        self._devices = plan.mesh.size
        self._leaves = [jax.tree.leaves(pool) for pool in layout.pools]
        self._parts: list[list[_Part]] = [[] for _ in layout.groups]
        ordered = functools.cache(_ordered)
        for parts, group in zip(self._parts, layout.groups, strict=True):
            for index in group.layers:
                layer, number = config.layers[index], layout.routes[index].pool
                leaves, tree = jax.tree.flatten(layout.pools[number])
                page, shares = (tuple(leaves), tree), plan.head_shares(layer)
                own = ordered(layout.kernels[index], plan.cached(layer).attention, *page)
                parts.append(_Part(number, shares, *own))
                if layer.ngrams:  # Every device has its whole history.
                    parts.append(_Part(number, 0 * shares, *ordered(None, None, *page)))

    def describe(self) -> dict[str, Any]:
        """Returns what two caches must have in common for one to take the other's pages."""
        groups = self._layout.groups
        return {
            "the tokens in a page (--block-size)": [group.page_size for group in groups],
            "the cache's groups, which depend on --max-model-len": [
                (*group.spec, group.layers) for group in groups
            ],
            "the pages' layout, which can depend on the devices": [
                [(part.heads * int(part.shares.max() + 1), part.size) for part in parts]
                for parts in self._parts
            ],
        }

    def size(self, group: int) -> int:
        return sum(part.size for part in self._parts[group])

    def pack(self, group: int, page: HostPage) -> np.ndarray:
        arrays = iter(page)
        pools = [[next(arrays) for _ in leaves] for leaves in self._leaves]
        packed = []
        for part in self._parts[group]:
            devices = np.unique(part.shares, return_index=True)[1]
            own = [x[devices].reshape(len(devices), -1).view(np.uint8) for x in pools[part.pool]]
            packed.append(np.hstack(own).view(part.unit).take(part.order, 1).view(np.uint8).ravel())
        return np.concatenate(packed)

    def unpack(self, group: int, packed: np.ndarray) -> HostPage:
        pools = [np.zeros((self._devices, nbytes(leaves)), np.uint8) for leaves in self._leaves]
        start = 0
        for part in self._parts[group]:
            shares = packed[start : start + part.size].view(part.unit).reshape(-1, len(part.order))
            for device, share in zip(pools[part.pool], part.shares, strict=True):
                device.view(part.unit)[part.order] = shares[share]
            start += part.size
        page = []
        for pool, leaves in zip(pools, self._leaves, strict=True):
            start = 0
            for leaf in leaves:
                own = pool[:, start : (start := start + leaf.size * leaf.dtype.itemsize)]
                page.append(own.view(leaf.dtype).reshape(-1, *leaf.shape))
        return page


def _ordered(
    kernel: Any, mixer: Any, leaves: tuple[jax.ShapeDtypeStruct, ...], tree: Any
) -> tuple[np.dtype, np.ndarray, int]:
    """Returns the last fields of a `_Part`. With no kernel, they are for the page's history."""
    ends = np.cumsum([nbytes(leaf) for leaf in leaves])
    page: KVPages = tree.unflatten(np.split(np.arange(ends[-1]), ends[:-1]))
    if isinstance(page.scales, dict) and isinstance(mixer, AttentionConfig):
        page = page._replace(scales=page.scales[kernel.page(mixer, jnp.dtype("f4")).scales.shape])
    if hasattr(kernel, "by_head"):
        parts = kernel.by_head(mixer, page)
    else:
        kept = page._replace(history=None) if kernel else page.history
        parts = [offsets[None] for offsets in jax.tree.leaves(kept)]
    order = np.hstack([part.reshape(len(part), -1) for part in parts]).ravel()
    breaks = np.flatnonzero(np.diff(order, prepend=-2) != 1)
    unit = math.gcd(int(np.gcd.reduce([*breaks, *order[breaks]])), len(order), int(ends[-1]))
    return (
        np.dtype(f"u{unit}" if unit in (1, 2, 4, 8) else f"V{unit}"),
        order[::unit] // unit,
        len(parts[0]),
    )
