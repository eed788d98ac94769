"""Compiles for GPUs that are not there."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from maxtext_vllm.compat.jax.cross_compile import as_if_on
from maxtext_vllm.compat.jax.gpu_topology import GpuHost


def gpu_mesh(topology):
    return Mesh(np.array(GpuHost.named(topology).devices()), ("model",))


def compile_for(topology, function, *arguments):
    """`arguments` have a shape and a dtype, and are replicated unless they name a mesh."""
    host = GpuHost.named(topology)
    named = [
        leaf.sharding.mesh
        for leaf in jax.tree.leaves(arguments)
        if isinstance(leaf.sharding, NamedSharding)
    ]
    mesh = named[0] if named else gpu_mesh(topology)

    def place(leaf):
        if isinstance(leaf.sharding, NamedSharding):
            return leaf
        replicated = NamedSharding(mesh, PartitionSpec())
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=replicated)

    with as_if_on(mesh):
        lowered = jax.jit(function).lower(*jax.tree.map(place, arguments))
    return lowered.compile(compiler_options=host.compiler_options)
