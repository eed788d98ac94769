"""Serve a MaxText transformer with vLLM, and do RL with it."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from maxtext_vllm.adapters.vllm.decode import decode_with_vllm
    from maxtext_vllm.config import Config, initialize
    from maxtext_vllm.transformer import Transformer
    from maxtext_vllm.weights.load import load_model

__all__ = ["Config", "Transformer", "decode_with_vllm", "initialize", "load_model"]

# Imported on first use: vLLM loads this package in every process, and most need no JAX.
_HOMES = {
    "Config": "config",
    "Transformer": "transformer",
    "decode_with_vllm": "adapters.vllm.decode",
    "initialize": "config",
    "load_model": "weights.load",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
