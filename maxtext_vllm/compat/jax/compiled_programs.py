"""JAX keeps a program for every shape that it has seen, and XLA maps each kernel on its own.

When a process has used up Linux's `vm.max_map_count`, XLA crashes or hangs. So the programs are
dropped before that, and compiled again as they are needed. This can go when JAX bounds its caches
by what they hold.
"""

import gc
import logging
import sys
from collections.abc import Hashable
from pathlib import Path

import jax

logger = logging.getLogger(__name__)

_MOST_SHAPES = 512
_MOST_OF_THE_FREE_MAPPINGS = 0.75


def mappings() -> tuple[int, int]:
    """Returns how many memory mappings this process has, and how many it may have."""
    if sys.platform != "linux":
        return 0, sys.maxsize
    used = Path("/proc/self/maps").read_bytes().count(b"\n")
    return used, int(Path("/proc/sys/vm/max_map_count").read_text())


class ProgramBudget:
    def __init__(self) -> None:
        self._shapes: set[Hashable] = set()
        self._fewest_mappings = sys.maxsize

    def make_room(self, shape: Hashable) -> None:
        """Drops the compiled programs if need be. Call it before running a program for `shape`."""
        if shape in self._shapes:
            return
        used, limit = mappings()
        fewest = self._fewest_mappings = min(self._fewest_mappings, used)
        crowded = used - fewest > _MOST_OF_THE_FREE_MAPPINGS * (limit - fewest)
        if crowded or len(self._shapes) >= _MOST_SHAPES:
            logger.info("Dropping JAX's compiled programs, after %d shapes.", len(self._shapes))
            jax.clear_caches()
            gc.collect()
            self._shapes.clear()
            self._fewest_mappings, _ = mappings()
        self._shapes.add(shape)


budget = ProgramBudget()
