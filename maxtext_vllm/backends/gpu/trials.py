"""Lets a kernel that has not met this GPU give way to the plain path, if it fails there.

A check runs, on small operands with the same tiles, when a program that wants it is first traced.
"""

import dataclasses
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax

from maxtext_vllm.backends.base import GPU_SETTING
from maxtext_vllm.backends.gpu.device import KernelError
from maxtext_vllm.backends.self_check import CheckFailed

logger = logging.getLogger(__name__)

_failures: dict[str, str] = {}


@dataclasses.dataclass(frozen=True)
class Trial:
    """`check` compares the kernel with its twin, and remembers a pass. None is for no device."""

    kernel: str
    check: Callable[[], None] | None

    def run[T](self, fast: Callable[[], T], plain: Callable[[], T]) -> T:
        if self.kernel not in _failures:
            try:
                if self.check:
                    # This thread is tracing, perhaps within a mesh. Another is free to compute.
                    with ThreadPoolExecutor(1) as apart:
                        apart.submit(self.check).result()
                return fast()
            except (KernelError, CheckFailed, jax.errors.JaxRuntimeError) as error:
                _failures[self.kernel] = (
                    error.fault if isinstance(error, CheckFailed) else str(error)
                )
                logger.warning(
                    "The Triton kernel for %s failed on this GPU, so slower code takes its place. "
                    "Please report this. If the start then fails, set %s=pallas. Cause: %s",
                    self.kernel,
                    GPU_SETTING,
                    _failures[self.kernel],
                )
        return plain()


def has_failed(kernel: str) -> bool:
    return kernel in _failures
