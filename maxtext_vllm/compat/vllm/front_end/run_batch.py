"""Shows us each line of `vllm run-batch` as it was written, and lets a bad one fail alone.

vLLM parses every body before it runs any, and gives up at the first bad one. No middleware sees
them. This can go when `run-batch` sends its lines through the server's application.
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any

import pydantic

from maxtext_vllm.compat.patch import replace

_MODULE = "vllm.entrypoints.launchers.run_batch"


def check_each_line(check: Callable[[str, Any], None]) -> None:
    """Calls `check`, which may raise, with each line's URL and body."""
    main = sys.modules["__main__"]
    is_main = getattr(main.__spec__, "name", None) == _MODULE
    run_batch: Any = main if is_main else importlib.import_module(_MODULE)
    parse = run_batch.BatchRequestInput.model_validate

    class Line(pydantic.BaseModel):
        custom_id: str
        method: str
        url: str
        written: Any = pydantic.Field(alias="body")

        @property
        def body(self) -> Any:
            """Checks and parses the body. vLLM reads it as it runs the line, which fails alone."""
            check(self.url, self.written)
            return parse(self.model_dump(by_alias=True)).body

    replace(run_batch, "BatchRequestInput", Line)
