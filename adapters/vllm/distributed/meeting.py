"""Hosts find each other, check that they agree, and join one JAX runtime.

JAX's runtime then watches them all, and ends every process once one has gone.
"""

import contextvars
import dataclasses
import datetime
import json
import logging
import socket
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import torch.distributed
from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed.utils import create_tcp_store
from vllm.utils.network_utils import join_host_port

from maxtext_vllm.adapters.vllm.config.settings import REPLICAS
from maxtext_vllm.compat.jax.gloo_address import bind_gloo_to
from maxtext_vllm.errors import ConfigError, WeightsError
from maxtext_vllm.utils import host

logger = logging.getLogger(__name__)

type Description = Mapping[str, Any]

_SECONDS_TO_COME = 45
_SECONDS_OF_SILENCE = 30
_SECONDS_TO_LEAVE = 10
_SECONDS_BETWEEN_LOOKS = 0.05
_REFUSAL = "refusal"
_LATE = (
    "Start every host with the same --nnodes, --master-addr and --master-port, and with its own "
    "--node-rank. To wait longer, raise --distributed-timeout-seconds."
)


@dataclasses.dataclass(frozen=True)
class Place:
    """One process among all the replicas'. An engine's hosts have consecutive ranks."""

    address: str
    port: int
    rank: int
    size: int
    hosts_per_engine: int
    patience: int

    @classmethod
    def of(cls, vllm_config: VllmConfig) -> "Place":
        parallel = vllm_config.parallel_config
        hosts = parallel.nnodes_within_dp
        return cls(
            address=parallel.master_addr,
            port=parallel.master_port,
            rank=parallel.data_parallel_index * hosts + parallel.node_rank_within_dp,
            size=vllm_config.additional_config[REPLICAS] * hosts,
            hosts_per_engine=hosts,
            patience=parallel.distributed_timeout_seconds or _SECONDS_TO_COME,
        )

    @property
    def engine_ranks(self) -> range:
        first = self.rank - self.rank % self.hosts_per_engine
        return range(first, first + self.hosts_per_engine)

    def name(self, rank: int) -> str:
        return f"{'host' if self.hosts_per_engine > 1 else 'replica'} {rank}"


class Hosts:
    """This process's link to the other hosts, through a store that the first one holds.

    `while_waiting` may raise an error that explains why a host is late.
    """

    def __init__(self, place: Place, while_waiting: Callable[[], object] = lambda: None) -> None:
        self.place = place
        self.address = envs.VLLM_HOST_IP or _address_toward(place)
        self._while_waiting = while_waiting
        logger.info("Waiting for %d processes at %s:%d.", place.size, place.address, place.port)
        self._store = _connect(place) if place.rank else _listen(place)
        if self._store.add(f"claims/{place.rank}", 1) > 1:
            raise ConfigError(f"Another process is {place.name(place.rank)} already. {_LATE}")

    def gather(self, topic: str, value: Any, patience: float = float("inf")) -> list[Any]:
        """Returns every process's value, by rank.

        It is safe to wait forever only once JAX watches the processes.
        """
        place = self.place
        deadline = time.monotonic() + patience
        keys = [f"{topic}/{rank}" for rank in range(place.size)]
        try:
            self._store.set(keys[place.rank], json.dumps(value))
            while late := [rank for rank, key in enumerate(keys) if not self._store.check([key])]:
                self._pause(deadline, " and ".join(map(place.name, late)))
            values = [json.loads(self._store.get(key)) for key in keys]
            self._store.add(f"{topic}/read", 1)
            # The first holds the store, and may be about to end with an error.
            while not place.rank and self._store.add(f"{topic}/read", 0) < place.size:
                self._pause(deadline, "every host's answer")
        except torch.distributed.DistError:
            raise ConfigError(f"The start was given up by {place.name(0)}. See its log.") from None
        return values

    def _pause(self, deadline: float, awaited: str) -> None:
        self._while_waiting()
        if time.monotonic() > deadline:
            raise ConfigError(f"Waited {self.place.patience} s for {awaited} in vain. {_LATE}")
        time.sleep(_SECONDS_BETWEEN_LOOKS)

    def agree_on_settings(self, settings: Description) -> None:
        self._compare(self.gather("settings", settings, self.place.patience))

    def agree_on_model[T](
        self, open_model: Callable[[], T], describe: Callable[[T], Description]
    ) -> T:
        """Returns the opened model once all hosts agree. If one cannot open it, all say why."""
        try:
            opened = open_model()
            description = describe(opened)
        except (ConfigError, WeightsError) as error:
            self.gather("model", {_REFUSAL: str(error)})
            raise
        self._compare(self.gather("model", description))
        return opened

    def _compare(self, descriptions: list[Description]) -> None:
        name = self.place.name
        for rank, description in enumerate(descriptions):
            if refusal := description.get(_REFUSAL):
                raise ConfigError(f"On {name(rank)}: {refusal}")
        first = descriptions[0]
        for rank, other in enumerate(descriptions):
            differences = [
                f"{key} is {first.get(key)!r} on {name(0)} and {other.get(key)!r} on {name(rank)}"
                for key in {**first, **other}
                if first.get(key) != other.get(key)
            ]
            if differences:
                raise ConfigError(
                    f"The hosts disagree: {'; '.join(differences)}. Give each the same model, "
                    "flags and packages."
                )

    def join_jax(self) -> None:
        """Joins JAX's distributed runtime. Call it before JAX has started its devices."""
        place = self.place
        coordinator = (
            None if place.rank else join_host_port(place.address, free_port(place.address))
        )
        coordinator, *_ = self.gather("coordinator", coordinator, place.patience)
        jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
        jax.distributed.initialize(
            coordinator,
            place.size,
            place.rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator,
            initialization_timeout=place.patience,
            heartbeat_timeout_seconds=_SECONDS_OF_SILENCE,
            shutdown_timeout_seconds=_SECONDS_TO_LEAVE,
        )
        bind_gloo_to(self.address)

    def devices(self, per_host: int) -> list[jax.Device]:
        """Returns the engine's devices, host by host.

        On a TPU a process's index need not be its rank.
        """
        processes = self.gather("process", jax.process_index())
        devices = []
        for rank in self.place.engine_ranks:
            own = jax.local_devices(processes[rank])
            if len(own) < per_host:
                raise ConfigError(
                    f"Each host needs {per_host} devices, and {self.place.name(rank)} has "
                    f"{len(own)} of kind {own[0].device_kind}. Use more hosts, or less "
                    "parallelism. On a CPU, JAX_NUM_CPU_DEVICES makes virtual devices."
                )
            devices += own[:per_host]
        if len(kinds := sorted({device.device_kind for device in devices})) > 1:
            raise ConfigError(f"The hosts have {' and '.join(kinds)}. Use devices of one kind.")
        return devices


HOSTS: contextvars.ContextVar[Hosts | None] = contextvars.ContextVar("hosts", default=None)
"""Set while an executor makes its worker."""


def free_port(address: str) -> int:
    with _server(address, 0) as probe:
        return int(probe.getsockname()[1])


def _server(address: str, port: int) -> socket.socket:
    family, *_, endpoint = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
    return socket.create_server(endpoint, family=family)


def _address_toward(place: Place) -> str:
    try:
        return host.address_toward(place.address, place.port)
    except OSError as error:
        raise ConfigError(f"--master-addr {place.address} cannot be reached: {error}.") from None


def _listen(place: Place) -> torch.distributed.Store:
    try:
        listener = _server(place.address, place.port)
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on {place.address}:{place.port}: {error.strerror}. --master-addr must "
            "be an address of the host with --node-rank 0, and --master-port free on it."
        ) from None
    store: torch.distributed.Store = create_tcp_store(
        place.address, place.port, listener, is_master=True, wait_for_workers=False, use_libuv=False
    )
    return store


def _connect(place: Place) -> torch.distributed.Store:
    deadline = time.monotonic() + place.patience
    timeout = datetime.timedelta(seconds=place.patience)
    while time.monotonic() < deadline:
        try:  # torch's own attempts outlast their time-out, and cannot be interrupted.
            socket.create_connection((place.address, place.port), place.patience).close()
        except OSError:
            time.sleep(10 * _SECONDS_BETWEEN_LOOKS)
        else:
            return torch.distributed.TCPStore(place.address, place.port, timeout=timeout)
    raise ConfigError(
        f"Waited {place.patience} s for {place.name(0)} at {place.address}:{place.port} in vain. "
        f"{_LATE}"
    )
