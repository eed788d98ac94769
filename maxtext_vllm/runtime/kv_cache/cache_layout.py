"""Which arrays hold each layer's cache, and which table of pages it goes by.

A *pool* is one `KVPages`. Layers are in *groups*, and a sequence has a table for each group, so
that one group can give up pages that another still needs. All groups take their page numbers from
one supply. So a number is only ever one group's, and the nth layers of all groups share a pool.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from maxtext_vllm.backends.base import Backend
from maxtext_vllm.backends.paged import KVPages
from maxtext_vllm.backends.sparse import SparsePages
from maxtext_vllm.model.architecture import AttentionConfig, CacheSpec, DeltaNetConfig
from maxtext_vllm.model.batch import ForwardBatch
from maxtext_vllm.quant.eight_bit import EightBit
from maxtext_vllm.utils.integers import cdiv, next_power_of_2

type Mixer = AttentionConfig | DeltaNetConfig

_MOST_STRETCH = 8  # How many times longer a kind's pages may be made, to match another's bytes.
_MOST_ENTRY_STRETCH = 64
_LITTLE_MEMORY = 32 << 20  # For a sequence of the greatest length.


class CacheGroup(NamedTuple):
    spec: CacheSpec
    page_size: int
    layers: tuple[int, ...]

    def pages_held(self, length: int, in_flight: int) -> int:
        """Returns the most pages that a sequence holds, with `in_flight` new tokens at once."""
        if self.spec.kind == "state":
            return 2
        if self.spec.kind == "full":
            return cdiv(length, self.page_size)
        return cdiv(min(self.spec.size + in_flight, length), self.page_size) + 1


class Route(NamedTuple):
    pool: int
    group: int
    entry_group: int | None = None  # For a layer whose compressed entries have pages of their own.

    @property
    def groups(self) -> tuple[int, ...]:
        return (self.group,) if self.entry_group is None else (self.group, self.entry_group)

    def batch(self, batches: Sequence[ForwardBatch]) -> ForwardBatch:
        """Returns the layer's batch, given one for each group."""
        if self.entry_group is None:
            return batches[self.group]
        return batches[self.group]._replace(entry_tables=batches[self.entry_group].block_tables)


@dataclasses.dataclass(frozen=True)
class CacheLayout:
    """The KV cache's layout. `kernels` and `routes` are by layer. `pools` has one page's shapes."""

    kernels: tuple[Any, ...]
    routes: tuple[Route, ...]
    groups: tuple[CacheGroup, ...]
    pools: tuple[KVPages, ...]

    @property
    def page_bytes(self) -> int:
        """Returns the bytes that one page number takes in all pools, on each device."""
        return nbytes(self.pools)

    @property
    def page_size(self) -> int:
        """Returns the smallest page size of any group."""
        return min(group.page_size for group in self.groups)

    @property
    def frees_pages(self) -> bool:
        return any(group.spec.kind != "full" for group in self.groups)

    @property
    def full_group(self) -> int:
        """Returns the index of the first group that keeps every page. There must be one."""
        return [group.spec.kind for group in self.groups].index("full")

    def pages_held(self, length: int, in_flight: int = 0) -> int:
        return sum(group.pages_held(length, in_flight) for group in self.groups)


def nbytes(pages: Any) -> int:
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in jax.tree.leaves(pages))


def view_for_layer(pool: KVPages, page: KVPages) -> KVPages:
    """Returns a pool in the shapes that one of its attention layers wants. No copy is made."""
    scales = pool.scales
    if isinstance(scales, dict):
        scales = None if page.scales is None else scales[page.scales.shape]
    arrays = pool._replace(scales=scales, history=None)
    return jax.tree.map(lambda array, like: array.reshape(-1, *like.shape), arrays, page)


def write_back(pool: KVPages, written: KVPages) -> KVPages:
    """Returns the pool with a layer's written view in it. This undoes `view_for_layer`."""
    if isinstance(pool.scales, dict):
        own = {} if written.scales is None else {written.scales.shape[1:]: written.scales}
        written = written._replace(scales=pool.scales | own)
    written = written._replace(history=pool.history)
    return jax.tree.map(lambda array, like: array.reshape(like.shape), written, pool)


@dataclasses.dataclass(frozen=True)
class CachePlanner:
    """Chooses a `CacheLayout`.

    `mixers` are the layers' attention or delta net configs, as one device sees them. `owners` says
    whose cache each layer reads, and `histories` what a layer keeps beside its state.
    """

    mixers: tuple[Mixer, ...]
    owners: tuple[int, ...]
    backend: Backend
    dtype: jnp.dtype
    quantized: EightBit | None
    histories: Mapping[int, Any] = dataclasses.field(default_factory=dict)
    entry_page_size: int | None = None

    def one_group(self, page_size: int) -> CacheLayout:
        """Returns a layout where every layer keeps all of a sequence's pages, in its own pool."""
        return self._layout(
            [CacheGroup(CacheSpec("full"), page_size, self._owning())], borrow=False
        )

    def roomy_page_size(self, least: int, max_length: int) -> int:
        """Returns a page size for `one_group`.

        There each page has a recurrent state, which should not outweigh its keys and values.
        """
        layers = self._owning()
        states = [index for index in layers if self._is_recurrent(index)]
        state_bytes = nbytes([self._page(index, least) for index in states])

        def outweighs(size: int) -> bool:
            pages = [self._page(index, size) for index in layers if index not in states]
            return size >= max_length or nbytes(pages) >= state_bytes

        return self._grown(least, outweighs)

    def by_cache_spec(self, page_size: int, max_length: int) -> CacheLayout:
        """Returns a layout that groups the layers by their `CacheSpec`.

        A model with no recurrent layers gets `one_group` instead, if a sequence of `max_length`
        takes no more memory that way.
        """
        if any(mixer.keeps_entries_apart for mixer in self.mixers):
            return self._with_entries_apart(page_size, max_length)
        kinds: dict[CacheSpec, list[int]] = collections.defaultdict(list)
        for index in self._owning():
            kinds[self.mixers[index].cache_spec()].append(index)
        sizes = self._page_sizes(kinds, page_size)
        anchor = len(kinds.get(CacheSpec("full")) or min(kinds.values(), key=len))
        groups = []
        for spec, layers in kinds.items():
            count = 1 if len(layers) < 1.5 * anchor else cdiv(len(layers), anchor)
            groups += [CacheGroup(spec, sizes[spec], tuple(layers[i::count])) for i in range(count)]
        grouped = self._layout(groups, borrow=True)
        if CacheSpec("state") in kinds:
            return grouped
        choices = self.one_group(page_size), grouped
        return min(choices, key=lambda layout: layout.page_bytes * layout.pages_held(max_length))

    def _with_entries_apart(self, page_size: int, max_length: int) -> CacheLayout:
        """Returns a layout with one group for recent tokens, and one for compressed entries.

        Entries take far fewer bytes for each token, so longer pages waste less. But a prefix hit
        is whole pages. So these are the shortest that come near the least memory.
        """
        layers = self._owning()
        recent = CacheGroup(self.mixers[0].cache_spec(), page_size, layers)

        def stretched(size: int) -> CacheLayout:
            layout = dataclasses.replace(self, entry_page_size=size)._layout([recent], borrow=False)
            routes = tuple(route._replace(entry_group=1) for route in layout.routes)
            groups = recent, CacheGroup(CacheSpec("full"), size, layers)
            return dataclasses.replace(layout, routes=routes, groups=groups)

        doublings = range(min(cdiv(max_length, page_size), _MOST_ENTRY_STRETCH).bit_length())
        choices = [*(stretched(page_size << n) for n in doublings), self.one_group(page_size)]
        costs = [layout.page_bytes * layout.pages_held(max_length) for layout in choices]
        enough = max(1.25 * min(costs), _LITTLE_MEMORY)
        return next(layout for layout, cost in zip(choices, costs, strict=True) if cost <= enough)

    def _is_recurrent(self, index: int) -> bool:
        return self.mixers[index].cache_spec().kind == "state"

    def _owning(self) -> tuple[int, ...]:
        return tuple(sorted(set(self.owners)))

    def _kernel(self, index: int, page_size: int) -> Any:
        kernel = self.mixers[index].paged_kernel(
            self.backend, self.dtype, page_size, self.quantized
        )
        if isinstance(kernel, SparsePages):
            return dataclasses.replace(kernel, entry_page_size=self.entry_page_size)
        return kernel

    def _page(self, index: int, page_size: int) -> KVPages:
        page: KVPages = self._kernel(index, page_size).page(self.mixers[index], self.dtype)
        return page

    def _page_sizes(self, kinds: dict[CacheSpec, list[int]], least: int) -> dict[CacheSpec, int]:
        """Returns page sizes that give every kind's pages the same bytes, or room for a state."""
        first = {spec: layers[0] for spec, layers in kinds.items()}
        state = first.pop(CacheSpec("state"), None)
        if state is not None and first:
            return dict.fromkeys(kinds, self._size_for_state(state, min(first.values()), least))
        sizes = {spec: nbytes(self._page(index, least).keys) for spec, index in first.items()}
        common = math.lcm(*sizes.values())
        stretches = {spec: common // size for spec, size in sizes.items()}
        if not self.backend.reshapes_freely or max(stretches.values(), default=1) > _MOST_STRETCH:
            stretches = {}
        return {spec: least * stretches.get(spec, 1) for spec in kinds}

    def _size_for_state(self, state: int, attention: int, least: int) -> int:
        kernel = self._kernel(state, least)

        def has_room(size: int) -> bool:
            page = self._page(attention, size)
            if kernel.borrows_pages:
                return bool(kernel.fits(self.mixers[state], page))
            return 2 * nbytes(page) > nbytes(self._page(state, least))

        return self._grown(least, has_room)

    def _grown(self, least: int, enough: Callable[[int], bool]) -> int:
        size = next(filter(enough, itertools.count(least, least)))
        if size == least:
            return size
        if self.backend.platform == "tpu":
            return least * next_power_of_2(size // least)
        step = math.lcm(least, 64) if size > 256 else least  # A GPU reads whole tiles faster.
        return cdiv(size, step) * step

    def _layout(self, groups: Sequence[CacheGroup], borrow: bool) -> CacheLayout:
        sizes = {index: group.page_size for group in groups for index in group.layers}
        kernels = [self._kernel(index, sizes[owner]) for index, owner in enumerate(self.owners)]
        pages = {index: self._page(index, size) for index, size in sizes.items()}
        lenders = [i for i in sorted(pages) if not self._is_recurrent(i)]
        for index in pages.keys() - lenders:
            if borrow and lenders and kernels[index].borrows_pages:
                pages[index] = pages[lenders[0]]

        users: dict[Hashable, list[KVPages]] = {}
        routes = {}
        for number, group in enumerate(groups):
            taken: collections.Counter[Hashable] = collections.Counter()
            for index in group.layers:
                kind = self._interchangeable(pages[index])
                taken[kind] += 1
                users.setdefault((kind, taken[kind]), []).append(pages[index])
                routes[index] = Route(list(users).index((kind, taken[kind])), number)
        pools = list(map(_shared_pool, users.values()))
        for index, history in self.histories.items():
            pools[routes[index].pool] = pools[routes[index].pool]._replace(history=history)
        return CacheLayout(
            kernels=tuple(kernels),
            routes=tuple(routes[owner] for owner in self.owners),
            groups=tuple(groups),
            pools=tuple(pools),
        )

    def _interchangeable(self, page: KVPages) -> Hashable:
        """Returns a key that is equal for pages that can lie in one pool."""
        arrays = jax.tree.leaves((page.keys, page.values))
        freely = self.backend.reshapes_freely
        return tuple((math.prod(a.shape) if freely else a.shape, a.dtype) for a in arrays)


def _shared_pool(pages: Sequence[KVPages]) -> KVPages:
    """Returns the shapes of one page of the pool that these layers share.

    Layers with different heads have different numbers of scales, which are kept apart by shape.
    """
    scales = {page.scales.shape: page.scales for page in pages if page.scales is not None}
    return pages[0]._replace(scales=scales) if len(scales) > 1 else pages[0]
