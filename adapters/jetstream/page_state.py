"""MaxText's view of a paged KV cache, in which a page group is a slot."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from maxtext_vllm.adapters.jetstream.pages import Cached, PageManager


@dataclasses.dataclass(frozen=True)
class PageState:
    """A copy of the tables. A page that only a prefix holds is in use, and in no slot's map."""

    page_status: np.ndarray
    page_map: np.ndarray
    num_pages_used: np.ndarray
    sequence_lengths: np.ndarray
    active_page: np.ndarray
    has_active_page: np.ndarray
    active_page_position: np.ndarray

    @classmethod
    def of(cls, pages: PageManager, streams: Sequence[Cached | None], width: int) -> "PageState":
        page_map = np.zeros((len(streams), width), np.int32)
        used = np.array([len(stream.pages) if stream else 0 for stream in streams], np.int32)
        lengths = np.array([len(stream.tokens) if stream else 0 for stream in streams], np.int32)
        for row, stream in zip(page_map, streams, strict=True):
            if stream:
                row[: len(stream.pages)] = stream.pages
        return cls(
            page_status=np.array(pages.in_use(), np.int32),
            page_map=page_map,
            num_pages_used=used,
            sequence_lengths=lengths,
            active_page=page_map[np.arange(len(streams)), np.maximum(used - 1, 0)],
            has_active_page=used > 0,
            active_page_position=lengths % pages.page_size,
        )


@dataclasses.dataclass(frozen=True)
class SlotPages:
    """What a program may do with MaxText's `PageManager`. The engine itself hands pages out."""

    num_pages: int
    tokens_per_page: int
    max_target_length: int
    max_page_groups: int
    max_pages_per_group: int
    _release: Callable[[int], PageState]

    def release_pages(self, page_state: PageState, page_group_id: int) -> PageState:
        return self._release(page_group_id)
