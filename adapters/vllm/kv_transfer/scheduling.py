"""What vLLM's scheduler must do differently with one of our connectors."""

import copy
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from maxtext_vllm.compat.vllm.engine.admission import RefusesWhatCannotRun
from maxtext_vllm.errors import ConfigError


class MovesPages(RefusesWhatCannotRun):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.defer_block_free = False  # A load is queued after every step that wrote its pages.

    def add_request(self, request: Request) -> None:
        super().add_request(request)
        try:
            if self.connector:
                self.connector.admit(request)
        except ConfigError as error:
            self.refuse(request, str(error))

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        """Has the first loaded request start again if it lacks room that those behind it hold.

        vLLM would wait for ever. One whose load failed, for one, needs more than a window's pages.
        """
        output = super().schedule(*args, **kwargs)
        holders = self.kv_holding_waiting
        blocked = not self.running and len(holders) > 1 and self._first_ready in holders
        if blocked and not any(map(self._is_loading, holders)):
            self._start_again(self._first_ready)
        return output

    def _is_loading(self, request: Request) -> bool:
        waits = request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
        return waits and request.request_id not in self.finished_recving_kv_req_ids

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> Any:
        if self.connector:
            model_runner_output = copy.copy(model_runner_output)
            model_runner_output.kv_connector_output = self.connector.take_output()
        return super().update_from_output(scheduler_output, model_runner_output)

    def _uncache_pages(self, request_id: str) -> None:
        super()._uncache_pages(request_id)
        if self.connector:
            self.connector.forget(self.requests[request_id])

    def _mamba_block_aligned_split(self, request: Request, tokens: int, *hits: int) -> int:
        tokens = super()._mamba_block_aligned_split(request, tokens, *hits)
        left = request.num_prompt_tokens - 1 - request.num_computed_tokens - sum(hits)
        early = self.connector and self.connector.ends_step_early(request)
        return left if early and 0 < left < tokens else tokens

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Always drops the offloaded pages too, and those that are on their way."""
        if self.connector:
            self.connector.stop_loading()
            output = self.connector.take_output()
            self._handle_failed_recving(output.failed_recving)
            self._update_from_kv_xfer_finished(output)
            for request in list(self.kv_holding_waiting):
                self._start_again(request)
            self.reset_connector_cache()
        return bool(super().reset_prefix_cache(reset_running_requests, reset_connector=False))

    def _start_again(self, request: Request) -> None:
        """Has a waiting request give up the pages that were loaded for it."""
        if request.status == RequestStatus.WAITING_FOR_STREAMING_REQ:
            return
        self.kv_holding_waiting.remove_request(request)
        self._inflight_prefills.discard(request)
        self.finished_recving_kv_req_ids.discard(request.request_id)
        self.failed_recving_kv_req_ids.discard(request.request_id)
        self.kv_cache_manager.free(request)
        request.num_computed_tokens = 0
        request.status = (
            RequestStatus.PREEMPTED if request.num_preemptions else RequestStatus.WAITING
        )
        self.waiting.prepend_request(request)
