"""Asks whether JAX has started its devices, without starting them.

This can go when `jax.extend.backend` offers that.
"""

from jax._src import xla_bridge


def jax_has_started() -> bool:
    return xla_bridge.backends_are_initialized()
