"""Has vLLM take a model's end tokens from the caller.

With `--hf-config-path`, vLLM does not read the model's own generation_config.json. With no such
file, it adds the default of transformers' config class, at which `generate` does not stop. This can
go when vLLM reads them as `from_pretrained` does.
"""

from collections.abc import Callable, Sequence
from typing import Any

from maxtext_vllm.compat.patch import patch
from maxtext_vllm.compat.vllm.hooks import is_active


def take_end_tokens_from(read: Callable[[Any], Sequence[int]]) -> None:
    """`read` is given vLLM's `ModelConfig`. A folder given as `--generation-config` still wins."""
    from vllm.config import ModelConfig

    @patch(ModelConfig, "try_get_generation_config")
    def with_end_tokens(original: Any, model_config: Any) -> Any:
        values = original(model_config)
        if not is_active() or model_config.generation_config not in ("auto", "vllm"):
            return values
        return values | {"eos_token_id": list(read(model_config))}
