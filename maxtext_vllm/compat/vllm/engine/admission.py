"""Mends two ways in which vLLM's scheduler admits waiting requests.

Each class can go when vLLM's scheduler does the same.
"""

import time
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from maxtext_vllm.compat.vllm.engine.failed_requests import FailsRequestsAlone

# A request for an adapter with no slot lets later ones pass it for this long.
_PATIENCE_SECONDS = 10


class CountsAdapters(FailsRequestsAlone):
    """A scheduler that counts the LoRA adapters of all running requests against `max_loras`.

    vLLM counts only the adapters of the step at hand, which a running request may sit out. It then
    admits one adapter too many, and fails an assertion in the next step. It also lets a request
    wait for as long as others keep the slots busy.
    """

    _running_adapters: tuple[int, set[int]] | None = None  # With the number of running requests.
    _draining = False

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        self._running_adapters = None
        self._draining = False
        return super().schedule(*args, **kwargs)

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        """Returns whether a waiting request may start. vLLM asks of each, and skips it on a no."""
        if not super()._handle_blocked_waiting_request(request):
            return False
        if not (self.lora_config and request.lora_request):
            return True
        if self._draining:
            return False
        if len(self._adapters() | {request.lora_request.lora_int_id}) <= self.lora_config.max_loras:
            return True
        self._draining = time.time() - request.arrival_time > _PATIENCE_SECONDS
        return False

    def _adapters(self) -> set[int]:
        if not self._running_adapters or self._running_adapters[0] != len(self.running):
            ids = {each.lora_request.lora_int_id for each in self.running if each.lora_request}
            self._running_adapters = len(self.running), ids
        return self._running_adapters[1]


class RefusesWhatCannotRun(FailsRequestsAlone):
    """A scheduler that fails a request that cannot run even alone.

    vLLM lets a request wait for room that an idle engine lacks, and all others behind it. And a
    lone request that outgrows the KV cache preempts itself and starts again, for ever.
    """

    _first_ready: Request | None = None

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        idle = not self.running
        self._first_ready = None
        self._let_lone_request_finish_its_step()
        alone = self.running[0] if len(self.running) == 1 else None
        output = super().schedule(*args, **kwargs)
        stuck = self._first_ready if idle else alone
        if stuck and not self._pages_will_come_free(stuck) and not stuck.num_in_flight_tokens:
            self.refuse(
                stuck,
                f"A sequence of {stuck.num_tokens} tokens cannot be scheduled, even alone. Shorten "
                "it, or raise the engine's --kv-cache-memory-bytes or --max-num-batched-tokens.",
            )
        return output

    def _pages_will_come_free(self, stuck: Request) -> bool:
        if self.running or self.num_waiting_for_streaming_input:
            return True
        if not self.connector:
            return False
        loading = stuck.status == RequestStatus.WAITING_FOR_REMOTE_KVS
        others = any(each is not stuck for each in self.kv_holding_waiting)
        aborted = len(self.requests) > sum(self.get_request_counts())
        return bool(loading or others or aborted or self.connector.has_pending_push_work())

    def _let_lone_request_finish_its_step(self) -> None:
        """Has a lone request sit a step out if its last is in flight and pages may be short.

        Pages that a window or a state has left behind are freed only once the step has ended.
        """
        if len(self.running) == 1 and (request := self.running[0]).num_in_flight_tokens:
            end = request.num_tokens_with_spec + request.num_output_placeholders
            tokens = min(end - request.num_computed_tokens, self.max_num_scheduled_tokens)
            tokens += self.num_lookahead_tokens
            groups = self.kv_cache_config.kv_cache_groups
            most = sum(1 + tokens // group.kv_cache_spec.block_size for group in groups)
            if self.kv_cache_manager.block_pool.get_num_free_blocks() < most:
                request.next_decode_eligible_step = self.current_step + 2  # It sits this one out.

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        ready = bool(super()._handle_blocked_waiting_request(request))
        if ready and not self._first_ready:
            self._first_ready = request
        return ready
