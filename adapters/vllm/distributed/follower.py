"""A host that runs the head's calls, in the head's order, on its own devices."""

import logging
import os
from typing import NoReturn

import jax
from vllm.config import VllmConfig
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.serial_utils import run_method

from maxtext_vllm.adapters.vllm.distributed.calls import Call, Reply
from maxtext_vllm.adapters.vllm.distributed.executor import HostExecutor
from maxtext_vllm.adapters.vllm.distributed.meeting import Hosts, Place
from maxtext_vllm.errors import ConfigError, WeightsError

logger = logging.getLogger(__name__)


class _Follower(HostExecutor):
    def __init__(self, vllm_config: VllmConfig, place: Place) -> None:
        self._place = place
        super().__init__(vllm_config)

    def _meet(self) -> Hosts:
        return Hosts(self._place)

    def serve(self) -> None:
        logger.info("Following %s.", self._place.name(self._place.engine_ranks[0]))
        while (call := self._calls.receive()).method != "shutdown":
            reply = self._run(call)
            if call.has_reply:
                self._calls.reply(reply)
        self.shutdown()
        jax.distributed.shutdown()

    def _run(self, call: Call) -> Reply:
        try:
            result = run_method(self.driver_worker, *call)
        except Exception as error:
            if call.failure_is_fatal:
                raise
            return Reply(error=f"{type(error).__name__}: {error}")
        overlaps = self.scheduler_config.async_scheduling
        if isinstance(result, AsyncModelRunnerOutput) and not overlaps:
            result.get_output()  # As the scheduler does on the head.
        return Reply(result)


def follow(vllm_config: VllmConfig, place: Place | None = None) -> None:
    """Runs the head's calls until it stops. By default, `place` comes from the flags."""
    try:
        _Follower(vllm_config, place or Place.of(vllm_config)).serve()
    except (ConfigError, WeightsError) as error:
        logger.critical("Error: %s", error)
        _leave()
    except Exception:
        logger.exception("This host has failed, so the engine stops.")
        _leave()


def _leave() -> NoReturn:
    """Exits at once: an orderly exit would wait for hosts that may be waiting for this one."""
    os._exit(1)
