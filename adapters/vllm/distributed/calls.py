"""Carries the engine's calls to its other hosts, and their replies back, on vLLM's queues."""

import dataclasses
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle
from vllm.distributed.device_communicators.shm_broadcast import Handle, MessageQueue

from maxtext_vllm.adapters.vllm.distributed.meeting import Hosts

_WITHOUT_REPLY = {"execute_model", "sample_tokens", "take_draft_token_ids", "shutdown"}
_ON_THE_DEVICES = {
    *_WITHOUT_REPLY,
    "compile_or_warm_up_model",
    "delete_kv_cache",
    "discard",
    "initialize_from_config",
    "sleep",
    "wake_up",
}


class Call(NamedTuple):
    method: str | Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def has_reply(self) -> bool:
        return self.method not in _WITHOUT_REPLY

    @property
    def failure_is_fatal(self) -> bool:
        """Returns whether a failure would leave the hosts running different programs."""
        return self.method in _ON_THE_DEVICES


class Reply(NamedTuple):
    result: Any = None
    error: str | None = None


class Calls:
    """Each host writes to a queue of its own. The head's is read by all, and theirs by the head."""

    def __init__(self, hosts: Hosts) -> None:
        head, *followers = hosts.place.engine_ranks
        rank = hosts.place.rank
        writers = followers if rank == head else [head]
        self._own = MessageQueue(len(writers), n_local_reader=0, connect_ip=hosts.address)
        handles = hosts.gather("queue", dataclasses.asdict(self._own.export_handle()))
        self._others = [MessageQueue.create_from_handle(Handle(**handles[w]), -1) for w in writers]
        self._count = 0
        for queue in self._own, *self._others:
            queue.wait_until_ready()

    def send(self, call: Call) -> None:
        """Sends a call to the other hosts, pickled at once.

        A queue would read a large array later, when vLLM may have reused it.
        """
        dumps = pickle.dumps if isinstance(call.method, str) else cloudpickle.dumps
        self._own.enqueue((self._count, dumps(call)))
        self._count += 1

    def replies(self) -> list[Reply]:
        return [queue.dequeue() for queue in self._others]

    def receive(self) -> Call:
        (head,) = self._others
        number, data = head.dequeue()
        assert number == self._count, "the queue has dropped a call"
        self._count += 1
        call: Call = pickle.loads(data)
        return call

    def reply(self, reply: Reply) -> None:
        self._own.enqueue(reply)
