"""Who holds which page of the KV cache. A page is free again once no sequence holds it."""

import collections
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from maxtext_vllm.errors import OutOfPagesError
from maxtext_vllm.runtime.batching import SequenceChunk
from maxtext_vllm.utils.integers import cdiv


class PageManager:
    """Hands out the pages of the KV cache, and counts the sequences that hold each.

    With `recurrent`, a sequence's last page also holds its state, which cannot be rewound.
    """

    def __init__(
        self, count: int, page_size: int, copy: Callable[[int, int], None], recurrent: bool = False
    ) -> None:
        self._recurrent = recurrent
        self.count = count
        self.page_size = page_size
        self._copy = copy
        self._free = list(reversed(range(count)))
        self._holders = [0] * count
        self._claims: dict[int, _Claim] = {}
        # The collector may drop a sequence at any moment, on any thread, so it only leaves a note.
        self._dropped: collections.deque[Any] = collections.deque()

    @property
    def free(self) -> int:
        while self._dropped:
            if claim := self._claims.pop(id(self._dropped.popleft()), None):
                for page in claim.pages:
                    self._release(page)
        return len(self._free)

    def in_use(self) -> list[bool]:
        free = set(self._free) if self.free else set()
        return [page not in free for page in range(self.count)]

    def _release(self, page: int) -> None:
        self._holders[page] -= 1
        if not self._holders[page]:
            self._free.append(page)

    def _take(self) -> int:
        self._holders[page := self._free.pop()] = 1
        return page

    def pages_for(self, length: int) -> int:
        return cdiv(length, self.page_size)

    def sequence(self, source: "Cached | None" = None, length: int = 0) -> "Cached":
        """Returns a new sequence that shares the first `length` tokens of `source`, if given."""
        cached = Cached(self)
        if source:
            cached.tokens += source.tokens[:length]
            if not self._recurrent or length == len(source.tokens):
                cached.pages += source.pages[: self.pages_for(length)]
        for page in cached.pages:
            self._holders[page] += 1
        claim = _Claim(cached, self._dropped.append)  # No Python runs, so Ctrl-C cannot cut in.
        claim.pages = cached.pages
        self._claims[id(claim)] = claim
        cached.claim = claim
        return cached

    def extend(
        self, growth: Sequence[tuple["Cached", Sequence[int]]], spare: int = 0
    ) -> list[SequenceChunk]:
        """Gives each sequence pages for more tokens: all of them, or none.

        A part-filled page that others hold too is copied before it is written to. A sequence that
        has tokens and no pages is computed again from its start.
        """
        free = self.free - spare
        partial = collections.Counter(c.pages[-1] for c, _ in growth if c.ends_mid_page)
        needed = sum(min(writers, self._holders[page] - 1) for page, writers in partial.items())
        needed += sum(self.pages_for(len(c.tokens) + len(new)) - len(c.pages) for c, new in growth)
        if needed > max(free, 0):
            raise OutOfPagesError(
                f"No KV pages are left: this needs {needed}, and {max(free, 0)} of {self.count} "
                "are free. Release a slot, drop a prefix, or raise pagedattn_num_pages."
            )
        chunks = []
        for cached, new in growth:
            pages = cached.pages
            if cached.ends_mid_page and self._holders[shared := pages[-1]] > 1:
                pages[-1] = self._take()
                self._copy(shared, pages[-1])
                self._release(shared)
            start = len(cached.tokens) if pages else 0
            cached.tokens += new
            chunks.append(SequenceChunk(cached.tokens[start:], start, pages))
            pages += [self._take() for _ in range(self.pages_for(len(cached.tokens)) - len(pages))]
        return chunks

    def truncate(self, cached: "Cached", length: int) -> None:
        """Takes back an `extend`. A page that it copied stays, since it holds the same tokens."""
        kept = 0 if self._recurrent and length < len(cached.tokens) else self.pages_for(length)
        del cached.tokens[length:]
        while len(cached.pages) > kept:
            self._release(cached.pages.pop())


class _Claim(weakref.ref["Cached"]):
    pages: list[int]


class Cached:
    """Tokens whose keys and values are in the KV cache. Dropping this gives its pages back."""

    claim: _Claim

    def __init__(self, manager: PageManager) -> None:
        self.manager = manager
        self.tokens: list[int] = []
        self.pages: list[int] = []

    def release(self) -> None:
        """Gives the pages back now, since a traceback or an old state may keep this alive."""
        self.manager._dropped.append(self.claim)

    @property
    def ends_mid_page(self) -> bool:
        return bool(self.pages) and len(self.tokens) % self.manager.page_size > 0

    def __reduce__(self) -> str:
        raise TypeError(
            "A cache lives in its engine's pool. Share it rather than copy or pickle it."
        )
