"""Tells an engine that has a process to itself from one that runs in the user's program.

This can go when vLLM's configuration says which it is.
"""

import traceback


def engine_owns_process() -> bool:
    """Call while the engine is being constructed. Holds for forks, spawns and Ray's actors."""
    callers = (frame.f_code.co_qualname for frame, _ in traceback.walk_stack(None))
    return "EngineCoreProc.__init__" in callers
