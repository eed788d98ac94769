"""Keeps slow grammars to a quarter of the engine's time, while any other request is running."""

import time
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler

from maxtext_vllm.adapters.vllm.structured.checked_grammar import CheckedGrammar

_REST_FOR_EACH_SECOND = 3


class PacesGrammars(Scheduler):
    """Grammars are stepped in the engine's loop, so every request in a step waits for them all."""

    _resume_at = 0.0

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        slow = []
        seconds = 0.0
        for request in self.running:
            structured = request.structured_output_request
            if structured and isinstance(grammar := structured.grammar, CheckedGrammar):
                spent = grammar.take_seconds()
                if grammar.is_slow:
                    slow.append(request)
                    seconds += spent
        if 0 < len(slow) < len(self.running):
            now = time.monotonic()
            self._resume_at = max(self._resume_at, now) + _REST_FOR_EACH_SECOND * seconds
            for request in slow if now < self._resume_at else ():
                request.next_decode_eligible_step = self.current_step + 2  # It sits this one out.
        return super().schedule(*args, **kwargs)
