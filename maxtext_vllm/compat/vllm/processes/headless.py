"""Lets a platform say what `vllm serve --headless` runs on a follower.

vLLM starts its own executor there, with a process for each device, whichever one is configured.
This can go when it starts the configured one.
"""

import functools
from types import SimpleNamespace
from typing import Any

from maxtext_vllm.compat.patch import patch


@functools.cache
def run_on_followers(function: str) -> None:
    """Has followers call the named function, which gets the `VllmConfig`.

    That function returns when the engine stops.
    """
    from vllm.entrypoints.cli import serve
    from vllm.utils.import_utils import resolve_obj_by_qualname

    @patch(serve, "MultiprocExecutor")
    def executor(original: Any, vllm_config: Any, monitor_workers: bool) -> SimpleNamespace:
        follow = resolve_obj_by_qualname(function)
        return SimpleNamespace(start_worker_monitor=lambda inline: follow(vllm_config))
