"""Lets the further samples of a prompt start at its last token.

vLLM's prefix hits end where a page does. It can end one within a page, which it then copies, but
looks for those only in recurrent models, and only at multiples of `--prefix-match-unit`. This can
go when it finds all but the last token of an equal prompt, in any model.
"""

import dataclasses
from collections.abc import Hashable
from typing import Any

from vllm.v1.core.kv_cache_utils import KVCacheBlockCopy
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from maxtext_vllm.compat.vllm.engine.failed_requests import FailsRequestsAlone
from maxtext_vllm.compat.vllm.engine.saved_prefix import SavedPrefix, save_prefix


@dataclasses.dataclass
class _Samples:
    """The unfinished requests that have one prompt, and the pages that they can start from."""

    key: Hashable
    length: int  # The prompt's, without its last token.
    requests: set[Request] = dataclasses.field(default_factory=set)
    first: Request | None = None  # The one that computes the prompt for the others.
    saved: SavedPrefix | None = None

    @property
    def usable(self) -> SavedPrefix | None:
        return self.saved if self.saved and self.saved.is_cached else None

    @property
    def running_first(self) -> Request | None:
        return self.first if self.first and self.first.status == RequestStatus.RUNNING else None

    @property
    def in_progress(self) -> bool:
        first = self.running_first
        return first is not None and first.num_computed_tokens < self.length

    @property
    def others_wait(self) -> bool:
        return any(each is not self.first and _has_yet_to_start(each) for each in self.requests)


def _has_yet_to_start(request: Request) -> bool:
    return request.status != RequestStatus.RUNNING and not request.num_output_tokens


class SharesPrompts(FailsRequestsAlone):
    """A scheduler in which one request computes a prompt, while others with that prompt wait.

    Its pages are then saved, and are the others' prefix hit. A prompt that has one request is
    never saved. The worker must make a step's `kv_cache_block_copies` first, and in order.
    """

    max_num_active_reqs: int

    def __init__(self, *args: Any, shares_prompts: bool, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._shares_prompts = shares_prompts
        self._by_prompt: dict[Hashable, _Samples] = {}
        self._by_request: dict[str, _Samples] = {}
        self._copies: list[KVCacheBlockCopy] = []

    def add_request(self, request: Request) -> None:
        super().add_request(request)
        if self._may_share(request):
            key = self._prompt_key(request)
            samples = self._by_prompt.setdefault(key, _Samples(key, request.num_prompt_tokens - 1))
            samples.requests.add(request)
            self._by_request[request.request_id] = samples
            self._save(samples)  # The first may have run already.

    def _may_share(self, request: Request) -> bool:
        return bool(
            self._shares_prompts
            and self.kv_cache_manager.prefix_cache_lookup_enabled(request)
            and request.num_prompt_tokens > 1
            and request.prompt_embeds is None
            and not (request.pooling_params or request.resumable)
            and self.requests.get(request.request_id) is request
        )

    def _prompt_key(self, request: Request) -> Hashable:
        """Returns what equal prompts have in common. vLLM's last hash stands for all before it."""
        hashes = request.block_hashes
        rest = request.prompt_token_ids[len(hashes) * self.hash_block_size :]
        lora = request.lora_request
        adapter = lora and (lora.lora_name, lora.lora_int_id, lora.lora_path)
        images = tuple((each.identifier, each.mm_position.offset) for each in request.mm_features)
        return adapter, request.cache_salt, images, *hashes[-1:], *rest

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        if samples := self._by_request.pop(request.request_id, None):
            samples.requests.remove(request)
            if not samples.requests:
                del self._by_prompt[samples.key]
        return super()._free_request(request, *args, **kwargs)

    def _uncache_pages(self, request_id: str) -> None:
        super()._uncache_pages(request_id)
        if samples := self._by_request.get(request_id):
            samples.saved = None

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        places = self.max_num_active_reqs
        output = super().schedule(*args, **kwargs)
        self.max_num_active_reqs = places
        if self._copies and output.num_scheduled_tokens:
            output.kv_cache_block_copies = [*self._copies, *(output.kv_cache_block_copies or ())]
            self._copies = []
        for id_, count in output.num_scheduled_tokens.items():
            samples = self._by_request.get(id_)
            if samples and self.requests[id_].num_computed_tokens - count < samples.length:
                self._save(samples)
        return output

    def _save(self, samples: _Samples) -> None:
        """Saves the first request's pages, as they will be after the steps that are scheduled."""
        first = samples.running_first
        if not first or samples.usable:
            return
        ahead = first.num_computed_tokens - samples.length
        # Keys and values stay as they are, but a recurrent state changes with each token.
        holds_them = ahead == 0 if self.has_mamba_layers else ahead >= 0
        if holds_them and samples.others_wait:
            samples.saved = save_prefix(self.kv_cache_manager, first, samples.length)
            self._copies += samples.saved.copies if samples.saved else ()

    def _mamba_block_aligned_split(self, request: Request, tokens: int, *hits: int) -> int:
        """Ends a step before the prompt's last token, if other requests wait for that state."""
        tokens = super()._mamba_block_aligned_split(request, tokens, *hits)
        samples = self._by_request.get(request.request_id)
        left = samples.length - request.num_computed_tokens - sum(hits) if samples else 0
        if samples and 0 < left < tokens and samples.first is request and samples.others_wait:
            return left
        return tokens

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        """Has a request wait while another computes its prompt."""
        if not super()._handle_blocked_waiting_request(request):
            return False
        samples = self._by_request.get(request.request_id)
        if not (samples and samples.in_progress and _has_yet_to_start(request)):
            return True
        self.max_num_active_reqs -= 1  # Later requests may pass it, but may not take its place.
        return False

    def _get_local_prefix_cache_hit(self, request: Request) -> Any:
        samples = self._by_request.get(request.request_id)
        if samples and _has_yet_to_start(request):
            if (saved := samples.usable) and (self.running or self._fits(saved, request)):
                return (
                    self.kv_cache_manager.create_kv_cache_blocks(saved.pages),
                    saved.length,
                    0,
                    False,
                )
            samples.first = request
        return super()._get_local_prefix_cache_hit(request)

    def _fits(self, saved: SavedPrefix, request: Request) -> bool:
        """Returns whether an idle engine has room for both the saved pages and their copies."""
        end = request.num_tokens + self.num_spec_tokens + self.num_lookahead_tokens
        return bool(
            saved.pages_needed(end) <= self.kv_cache_manager.block_pool.get_num_free_blocks()
        )
