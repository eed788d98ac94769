"""The server stops at the same tokens as every other front end."""

from typing import Any

from maxtext_vllm.compat.vllm.end_tokens import take_end_tokens_from
from maxtext_vllm.weights.hub import ModelFiles


def install() -> None:
    take_end_tokens_from(_end_tokens)


def _end_tokens(model_config: Any) -> tuple[int, ...]:
    def files(source: str) -> ModelFiles:
        return ModelFiles(source, model_config.revision, model_config.hf_token)

    elsewhere = model_config.hf_config_path
    return files(model_config.model).end_tokens(files(elsewhere) if elsewhere else None)
