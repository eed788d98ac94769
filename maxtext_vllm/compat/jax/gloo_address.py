"""Has collectives among CPUs listen on a given address.

JAX takes the one that the machine's name resolves to, which may be unreachable or public. This can
go when `jax.distributed.initialize` takes an address for them.
"""

from typing import Any

import jax.extend.backend
from jax._src import distributed, xla_bridge
from jax._src.lib import _jax


def bind_gloo_to(address: str) -> None:
    """Makes CPU collectives listen on `address`. Call it before JAX has started its devices."""

    def cpu_client() -> Any:
        client = distributed.global_state.client
        assert client is not None
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname=address))

    jax.extend.backend.register_backend_factory("cpu", cpu_client, priority=0, fail_quietly=False)
