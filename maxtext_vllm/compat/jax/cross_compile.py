"""Tracing for GPUs or TPUs that this machine does not have."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import jax
import jax.extend


@contextlib.contextmanager
def as_if_on(mesh: jax.sharding.Mesh) -> Iterator[None]:
    """Makes kernels choose their code and block sizes for `mesh`. Trace and lower inside it.

    Pallas reads the abstract mesh. tpu-inference asks `jax.devices()`, and tokamax asks that, the
    default device and the default back end. Each patch can go when they read the abstract mesh too.
    The patches hold for every thread, so nothing else should be traced meanwhile.
    """
    devices = list(mesh.devices.flat)
    real_devices = jax.devices

    def patched_devices(backend: str | None = None) -> list[jax.Device]:
        return devices if backend in (None, devices[0].platform) else real_devices(backend)

    with (
        mock.patch.object(jax, "devices", patched_devices),
        mock.patch.object(jax, "default_backend", lambda: devices[0].platform),
        mock.patch.object(jax.extend.backend, "get_default_device", lambda: devices[0]),
        jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
    ):
        yield
