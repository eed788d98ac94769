"""Leaves the mesh that a caller has entered. JAX has no public way out of `with mesh:`.

The private one can go when Tunix stops entering meshes that way, or `jax.set_mesh` leaves them.
"""

import contextlib
from collections.abc import Iterator

import jax
from jax._src.config import mesh_context_manager


@contextlib.contextmanager
def no_ambient_mesh() -> Iterator[None]:
    """Leaves the caller's mesh, which is in every program's key and may be of other devices."""
    before = mesh_context_manager.swap_local(())
    try:
        with jax.set_mesh(None):
            yield
    finally:
        mesh_context_manager.set_local(before)
