"""Where a step's time goes."""

import collections
import contextlib
import time
from collections.abc import Iterator

PHASES = "rollout", "reward", "reference", "old_policy", "forward_backward", "optimizer", "sync"


class Clock:
    """Sums the seconds of each phase. Phases overlap if the sampler has devices of its own."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = collections.defaultdict(float)

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._seconds[phase] += time.monotonic() - start

    def take(self) -> dict[str, float]:
        """Returns the seconds of the phases that have run since the last call."""
        return {phase: self._seconds.pop(phase) for phase in PHASES if phase in self._seconds}
