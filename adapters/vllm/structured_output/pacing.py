"""Shares the processor between the model and grammars.

Slow grammars get a quarter of the engine's time while any other request is running. A grammar that
is compiling gets all of it while none is.
"""

import time
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from maxtext_vllm.adapters.vllm.structured_output.checked_grammar import CheckedGrammar

_REST_FOR_EACH_SECOND = 3
_IDLE_SECONDS = 0.002


class PacesGrammars(Scheduler):
    """A scheduler that has requests with slow grammars sit out some steps.

    Grammars are stepped in the engine's loop, so every request in a step waits for them all.
    """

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
        output = super().schedule(*args, **kwargs)
        if not self.running and any(map(_is_compiling, self.waiting)):
            time.sleep(_IDLE_SECONDS)  # An engine in the user's process would spin.
        return output


def _is_compiling(request: Request) -> bool:
    return bool(request.status == RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR)
