"""Where this package's messages go under vLLM."""

import logging


def share_log() -> None:
    """Sends this package's messages to vLLM's log, unless the program has sent them elsewhere."""
    ours = logging.getLogger("maxtext_vllm")
    theirs = logging.getLogger("vllm")
    if not ours.handlers and theirs.handlers:
        ours.handlers = list(theirs.handlers)
        ours.propagate = False
        ours.setLevel(theirs.level)
