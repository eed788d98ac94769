"""The GPU that kernels are sized and compiled for, and how a Triton kernel is launched on it."""

import dataclasses
from typing import Any, NamedTuple

import jax

from maxtext_vllm.compat.jax import triton_call
from maxtext_vllm.utils.integers import next_power_of_2

LEAST_SIDE = 16  # Of a product in Triton.

_KIB = 1024
_SHARED_MEMORY = {(8, 0): 163 * _KIB, (9, 0): 227 * _KIB, (10, 0): 227 * _KIB, (10, 3): 227 * _KIB}
_LEAST_SHARED_MEMORY = 99 * _KIB
_TENSOR_MEMORY_COLUMNS = 512  # Blackwell's. A kernel that takes more hangs the GPU.


class KernelError(RuntimeError):
    """A kernel cannot be compiled for this GPU."""


class Launch(NamedTuple):
    """How many copies of a kernel run, each with so many warps and stages of loads in flight."""

    programs: int
    warps: int = 4
    stages: int = 1
    registers: int | None = None  # For a thread. Left to choose, ptxas may spill to fit fewer.


@dataclasses.dataclass(frozen=True)
class Gpu:
    """With `interpret`, the Pallas kernels run as plain JAX on any device."""

    compute_capability: tuple[int, int] = (9, 0)
    multiprocessors: int = 132
    interpret: bool = False

    @classmethod
    def of(cls, device: jax.Device) -> "Gpu":
        major, minor = map(int, device.compute_capability.split("."))
        return cls((major, minor), device.core_count)

    @property
    def shared_memory(self) -> int:
        """Returns the bytes of shared memory that one program may use."""
        return _SHARED_MEMORY.get(self.compute_capability, _LEAST_SHARED_MEMORY)

    @property
    def has_fp8(self) -> bool:
        return self.compute_capability >= (8, 9)

    def run(
        self,
        kernel: Any,
        constants: Any,
        launch: Launch,
        inputs: tuple[Any, ...],
        updated: tuple[Any, ...] = (),
        results: tuple[Any, ...] = (),
    ) -> tuple[Any, ...]:
        """Runs `kernel(*inputs, *updated, *results, constants)`. Returns `*results, *updated`.

        Each argument is a tree of tuples. It has arrays, which the kernel gets as pointers, and
        may have None. An integer among `inputs` may change with no new compilation.
        """
        types = triton_call.signature((*inputs, *updated, *results))
        compiled = self.compile(kernel, types, constants, launch)
        flat = map(jax.tree.leaves, (inputs, updated, results))
        arrays = triton_call.call(compiled, launch.programs, *flat)
        outputs: tuple[Any, ...] = jax.tree.unflatten(
            jax.tree.structure((*results, *updated)), arrays
        )
        return outputs

    def compile(self, kernel: Any, types: tuple[Any, ...], constants: Any, launch: Launch) -> Any:
        """Compiles a kernel, with as many of the launch's stages as the GPU has room for.

        If `constants` has a field `stages`, that is set too.
        """
        major, minor = self.compute_capability
        for stages in range(launch.stages, 0, -1):
            if hasattr(constants, "stages"):
                constants = dataclasses.replace(constants, stages=stages)
            options = 10 * major + minor, launch.warps, stages, launch.registers
            try:
                compiled = triton_call.compiled(kernel, types, constants, *options)
            except Exception as error:  # Triton's passes and its assembler raise many kinds.
                raise KernelError(f"{kernel.__name__} does not compile: {error}") from error
            needs = compiled.metadata
            if needs.shared <= self.shared_memory and needs.tmem_size <= _TENSOR_MEMORY_COLUMNS:
                return compiled
        raise KernelError(f"{kernel.__name__} needs more memory than a multiprocessor has")


def tile_size(size: int) -> int:
    return max(next_power_of_2(size), LEAST_SIDE)
