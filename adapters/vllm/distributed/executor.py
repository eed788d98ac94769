"""vLLM's executor of one process, on every host. The head's repeats each call to the others.

vLLM's executors for several hosts start a process for each device, where JAX wants one a host. They
also part the worker from the scheduler, lose a follower's errors, and after a failed call take its
replies for the next one's.
"""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import jax
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from maxtext_vllm.adapters.vllm.config.settings import STOPS_AT_ONCE
from maxtext_vllm.adapters.vllm.distributed.agreement import describe_settings
from maxtext_vllm.adapters.vllm.distributed.calls import Call, Calls
from maxtext_vllm.adapters.vllm.distributed.meeting import HOSTS, Hosts, Place
from maxtext_vllm.adapters.vllm.log import share_log
from maxtext_vllm.compat.vllm.engine.failed_requests import BAD_REQUEST
from maxtext_vllm.errors import ConfigError

logger = logging.getLogger(__name__)

# The head alone reads adapters. They reach the others with the requests that use them.
_HEAD_ONLY = {"add_lora", "remove_lora", "pin_lora", "list_loras"}
_STAGING = {"update_weights", "stage_own_weights"}


class HostExecutor(UniProcExecutor):
    def _meet(self) -> Hosts:
        raise NotImplementedError

    def _init_executor(self) -> None:
        share_log()
        if self.vllm_config.additional_config.get(STOPS_AT_ONCE):
            self.vllm_config.shutdown_timeout = 0
        self._hosts = self._meet()
        self._hosts.agree_on_settings(describe_settings(self.vllm_config))
        token = HOSTS.set(self._hosts)
        try:
            super()._init_executor()
        finally:
            HOSTS.reset(token)
        self._calls = Calls(self._hosts)


class HeadExecutor(HostExecutor):
    _on_failure: Callable[[], None] | None = None
    _stopped = False

    def _meet(self) -> Hosts:
        if self.parallel_config.node_rank_within_dp:
            raise ConfigError("This host follows another's engine. Run `vllm serve --headless`.")
        return Hosts(Place.of(self.vllm_config))

    def register_failure_callback(self, callback: Callable[[], None]) -> None:
        self._on_failure = callback

    def collective_rpc(
        self,
        method: str | Callable[..., Any],
        timeout: float | None = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        non_block: bool = False,
        single_value: bool = False,
    ) -> Any:
        if method == "reload_weights":  # No host may replace a weight until all have read theirs.
            self.collective_rpc("stage_own_weights", timeout, args, kwargs)
            method, args, kwargs = "finish_weight_update", (), None
        call = Call(method, args, kwargs or {})
        if method not in _HEAD_ONLY:
            self._calls.send(call)
        if method in _HEAD_ONLY or not call.has_reply:
            return super().collective_rpc(method, timeout, args, kwargs, non_block, single_value)
        results = self._staged_alike(call) if method in _STAGING else self._results(call)
        result = results[0] if single_value else results
        if not non_block:
            return result
        future: Future[Any] = Future()
        future.set_result(result)
        return future

    def _staged_alike(self, call: Call) -> list[Any]:
        """Drops the update on every host, unless all have read the same weights."""
        try:
            digests = self._results(call)
            if len(set(digests)) > 1:
                raise ConfigError(
                    f"{BAD_REQUEST}The hosts have read different weights, and none has changed. "
                    "Give all the same files, on shared storage."
                )
        except Exception:
            self.collective_rpc("shutdown_weight_transfer_engine")
            raise
        return [None] * len(digests)

    def _results(self, call: Call) -> list[Any]:
        """Runs a call on this host, and returns every host's result.

        Each reply is read even after a failure that is not fatal, or it would pass for a later one.
        """
        try:
            results: list[Any] = super().collective_rpc(call.method, None, call.args, call.kwargs)
        except Exception:
            if call.failure_is_fatal:
                self._fail()
            elif any(reply.error is None for reply in self._calls.replies()):
                self._fail_if_split(call)
            raise
        place = self._hosts.place
        for rank, reply in zip(place.engine_ranks[1:], self._calls.replies(), strict=True):
            if reply.error is not None:
                self._fail_if_split(call)
                raise RuntimeError(f"On {place.name(rank)}: {reply.error}")
            results.append(reply.result)
        return results

    def _fail_if_split(self, call: Call) -> None:
        """Stops the engine after a call that only some hosts carried out, if it changed weights."""
        if call.method == "finish_weight_update":
            self._fail()

    def _fail(self) -> None:
        if self._on_failure:
            self._on_failure()

    def shutdown(self) -> None:
        if self._stopped:
            return
        self._stopped = True
        self._calls.send(Call("shutdown", (), {}))
        super().shutdown()
        jax.distributed.shutdown()
