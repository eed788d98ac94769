"""Tells an engine that has a process to itself from one that runs in the user's program.

This can go when vLLM's configuration says which it is.
"""

import traceback


def engine_owns_process() -> bool:
    """Returns whether the engine has a process to itself: a fork, a spawn or a Ray actor.

    Call it while the engine is being constructed.
    """
    callers = (frame.f_code.co_qualname for frame, _ in traceback.walk_stack(None))
    return "EngineCoreProc.__init__" in callers
