"""Keeps processed images only in the front end, which then sends them with each request.

By default vLLM keeps them in the engine, and the front end notes which it has sent as soon as it
has processed them. After a request that is refused or cancelled in between, the next one with that
image fails. This can go when `--mm-processor-cache-type` takes `processor_only`.
"""

from collections.abc import Callable
from typing import Any

from vllm.multimodal.cache import factories

from maxtext_vllm.compat.patch import patch


def keep_in_front_end(is_ours: Callable[[Any], bool]) -> None:
    @patch(factories, "_get_cache_type")
    def cache_type(original: Any, vllm_config: Any) -> Any:
        kind = original(vllm_config)
        return "processor_only" if kind and is_ours(vllm_config) else kind
