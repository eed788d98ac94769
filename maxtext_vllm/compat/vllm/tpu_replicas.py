"""Lets us refuse `LLM(data_parallel_size=N)` on a TPU, as vLLM does on every other device.

vLLM allows it there because tpu-inference's worker splits one engine. With ours, `LLM` would start
replicas and send them nothing. This can go when vLLM asks the worker, and not the platform.
"""

from collections.abc import Callable
from typing import Any

from maxtext_vllm.compat.patch import patch


def check_blocking_engines(check: Callable[[Any], None]) -> None:
    """`check` is given the config of each engine that `LLM` is about to start."""
    from vllm.v1.engine.llm_engine import LLMEngine

    @patch(LLMEngine, "__init__")
    def checked(
        start: Callable[..., None], self: Any, vllm_config: Any, *a: Any, **kw: Any
    ) -> None:
        check(vllm_config)
        start(self, vllm_config, *a, **kw)
