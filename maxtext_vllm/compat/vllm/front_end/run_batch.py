"""Shows us each line of `vllm run-batch` as it was written, and lets a bad one fail alone.

vLLM parses every body before it runs any, and gives up at the first bad one. No middleware sees
them. This can go when `run-batch` sends its lines through the server's application.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import pydantic

from maxtext_vllm.compat.patch import patch

_MODULE = "vllm.entrypoints.launchers.run_batch"

type Check = Callable[[str, Any], None]


class _Line(pydantic.BaseModel):
    """vLLM hands a handler only the `body`, so that is made to hold the whole line."""

    custom_id: str
    method: str
    url: str
    written: Any = pydantic.Field(alias="body")

    @property
    def body(self) -> "_Line":
        return self


def check_each_line(make_check: Callable[[Any], Check]) -> None:
    """`make_check` is given the engine. The check is given a line's URL and body, and may raise."""
    main = sys.modules["__main__"]
    is_main = getattr(main.__spec__, "name", None) == _MODULE
    module: Any = main if is_main else importlib.import_module(_MODULE)
    parse = module.BatchRequestInput.model_validate
    module.BatchRequestInput = _Line

    def checked(check: Check, wrap: Any, handler: Any) -> Any:
        async def handle(line: _Line) -> Any:
            check(line.url, line.written)
            body = parse(line.model_dump(by_alias=True)).body
            return await (wrap(handler) if wrap else handler)(body)

        return handle

    @patch(module, "build_endpoint_registry")
    async def build(original: Any, engine_client: Any, args: Any) -> Any:
        endpoints = await original(engine_client, args)
        check = make_check(engine_client)
        for endpoint in endpoints.values():
            endpoint["wrapper_fn"] = functools.partial(checked, check, endpoint["wrapper_fn"])
        return endpoints
