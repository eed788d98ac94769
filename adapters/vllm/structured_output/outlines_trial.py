"""Tries a constraint within a budget, before vLLM gives it to outlines.

Its automaton can have millions of states. vLLM stops waiting for that, but cannot stop the work.
"""

import functools
from collections.abc import Callable
from typing import Any

from maxtext_vllm.adapters.vllm.structured_output.compile_process import CompileProcess


class OutlinesTrial(CompileProcess):
    """Tries constraints in another process. `attempt` takes the name of a kind, and a text."""

    def __init__(self, vocabulary: Any) -> None:
        super().__init__(functools.partial(_load, vocabulary))
        self.attempt = functools.lru_cache(maxsize=32)(self.run)


def _load(vocabulary: Any) -> Callable[[str, str], None]:
    import outlines_core

    def attempt(kind: str, text: str) -> None:
        if kind == "JSON":
            outlines_core.Index(outlines_core.json_schema.build_regex_from_schema(text), vocabulary)
        elif kind == "REGEX":
            outlines_core.Index(text, vocabulary)

    return attempt
