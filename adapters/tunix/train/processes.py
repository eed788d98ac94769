"""A run on several hosts. Each takes the same steps, and only the first writes files."""

import json
import pickle
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from maxtext_vllm.adapters.tunix.train.settings.common import Settings
from maxtext_vllm.compat.jax.gloo_address import bind_gloo_to
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.utils import host
from maxtext_vllm.utils.integers import next_power_of_2

_SECONDS_TO_LEAVE = 30


def join(settings: Settings) -> None:
    """Joins the other hosts, if there are any. Call it before JAX has started its devices."""
    if not (address := settings.coordinator_address):
        return
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    if address == "auto":
        jax.distributed.initialize(shutdown_timeout_seconds=_SECONDS_TO_LEAVE)
        return
    name, _, port = address.rpartition(":")
    try:
        own = host.address_toward(name.strip("[]"), int(port))
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"coordinator_address={address!r} must be the first host's HOST:PORT: {error}."
        ) from None
    jax.distributed.initialize(
        address,
        settings.num_processes,
        settings.process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        shutdown_timeout_seconds=_SECONDS_TO_LEAVE,
    )
    bind_gloo_to(own)


def several() -> bool:
    return jax.process_count() > 1


def is_first() -> bool:
    return jax.process_index() == 0


def most(value: int) -> int:
    """Returns the largest of the hosts' values. Every host must call this."""
    return int(multihost_utils.process_allgather(np.int32(value)).max()) if several() else value


def from_first[T](compute: Callable[[], T]) -> T:
    """Returns what the first host computes, or raises its `ConfigError`. All must call it."""
    if not several():
        return compute()
    message = b""
    if is_first():
        try:
            message = pickle.dumps(compute())
        except ConfigError as error:
            message = pickle.dumps(error)
    padded = message.ljust(next_power_of_2(most(len(message))))
    result: T = pickle.loads(multihost_utils.broadcast_one_to_all(np.frombuffer(padded, np.uint8)))
    if isinstance(result, ConfigError):
        raise result
    return result


def require_same(values: dict[str, Any]) -> None:
    """Raises on every host unless all have the first one's values."""
    own = json.loads(json.dumps(values))
    firsts = from_first(lambda: own)
    others = [name for name in own if firsts.get(name) != own[name]]
    if most(len(others)):
        detail = f"this one and the first in {', '.join(others)}" if others else "see their logs"
        raise ConfigError(
            f"The hosts disagree: {detail}. Give each the same settings and files, and one "
            "base_output_directory that all of them see."
        )
