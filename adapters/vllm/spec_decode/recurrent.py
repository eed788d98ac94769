"""Takes rejected drafts back out of a recurrent state, which keeps no earlier value.

The state is copied before a step with drafts, and put back if one is rejected. It then lags the
accepted tokens, which the next step computes again.
"""

from collections.abc import Mapping
from typing import Any

from maxtext_vllm.adapters.vllm.request import Request
from maxtext_vllm.runtime.batching import SequenceChunk
from maxtext_vllm.runtime.model_runner import ModelRunner


class StateRollback:
    def __init__(self, executor: ModelRunner, most_drafts: int) -> None:
        groups = executor.kv_cache.layout.groups
        self._cache = executor.kv_cache
        self._groups = [index for index, group in enumerate(groups) if group.spec.kind == "state"]
        self._page_size = groups[self._groups[0]].page_size
        self._most_lag = 2 * most_drafts
        self._copies: dict[str, dict[int, Any]] = {}
        self._behind: dict[str, int] = {}  # The number of tokens in each state that lags.

    def start(self, id_: str, scheduled: int) -> int:
        return self._behind.pop(id_, scheduled)

    def room(self, id_: str, request: Request) -> int:
        """Returns the most drafts that a request may have. A step with none ends the lag.

        A page's first and last tokens get such a step, since vLLM caches the state between them.
        """
        position = len(request.tokens) - 1
        place = position % self._page_size
        if not place or position - self._behind.get(id_, position) > self._most_lag:
            return 0
        return self._page_size - 2 - place

    def save(self, id_: str, chunk: SequenceChunk) -> None:
        pages = (chunk.tables[group][chunk.start // self._page_size] for group in self._groups)
        self._copies[id_] = {page: self._cache.read_page(page) for page in pages}

    def settle(self, requests: Mapping[str, Request], chunks: Mapping[str, SequenceChunk]) -> None:
        for id_, copies in self._copies.items():
            chunk = chunks[id_]
            if len(requests[id_].tokens) <= chunk.start + len(chunk.token_ids):
                for page, copy in copies.items():
                    self._cache.write_pages([page], copy)
                self._behind[id_] = chunk.start
        self._copies = {}

    def forget(self, id_: str) -> None:
        self._behind.pop(id_, None)

    def warm_up(self) -> None:
        self._cache.write_pages([0], self._cache.read_page(0))
