"""Lets a platform say what `vllm serve --headless` runs on a follower.

vLLM starts its own executor there, with a process for each device, whichever one is configured.
This can go when it starts the configured one.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any


def run_on_followers(follow: Callable[[Any], None]) -> None:
    """`follow` is given the `VllmConfig`, and returns when the engine has stopped."""
    from vllm.entrypoints.cli import serve

    def executor(vllm_config: Any, monitor_workers: bool) -> SimpleNamespace:
        return SimpleNamespace(start_worker_monitor=lambda inline: follow(vllm_config))

    serve.MultiprocExecutor = executor
