"""The classes that vLLM's registry has in place of torch models."""

import dataclasses
import importlib
from typing import Any, ClassVar, NoReturn

import torch
from vllm.config import VllmConfig

from maxtext_vllm.compat.patch import copy_with
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families.common.family import OWN_ARCHITECTURE
from maxtext_vllm.families.towers import TOWERS
from maxtext_vllm.weights.hub import ModelFiles

ARCHITECTURE = OWN_ARCHITECTURE

_MODULES = {family.architecture: family.vllm_module for family in TOWERS.values()}


class MaxTextForCausalLM(torch.nn.Module):
    """A stub whose signatures tell vLLM that the model generates text.

    The worker runs the real one, in JAX.
    """

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        _not_torch()

    def embed_input_ids(self, input_ids: torch.Tensor) -> NoReturn:
        _not_torch()

    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor) -> NoReturn:
        _not_torch()

    def compute_logits(self, hidden_states: torch.Tensor) -> NoReturn:
        _not_torch()


def _not_torch() -> NoReturn:
    raise ConfigError(f"{ARCHITECTURE} runs only in maxtext-vllm's own worker. Drop --worker-cls.")


def _vllms_class(stub: type) -> Any:
    """Imports it only for its own model, since that is slow."""
    module = importlib.import_module(f"vllm.model_executor.models.{_MODULES[stub.__name__]}")
    return getattr(module, stub.__name__)


class _VllmsProcessor:
    """Gives a stub the processor of vLLM's class, which may read it from `--hf-config-path`."""

    def __get__(self, instance: Any, owner: type) -> Any:
        factories = _vllms_class(owner)._processor_factory

        def info(context: Any) -> Any:
            model = context.model_config
            if model.hf_config_path and not ModelFiles(model.model).has_image_processor():
                elsewhere = copy_with(model, model=model.hf_config_path)
                context = dataclasses.replace(context, model_config=elsewhere)
            return factories.info(context)

        return dataclasses.replace(factories, info=info)


class _TakesImages(MaxTextForCausalLM):
    supports_multimodal: ClassVar[bool] = True
    _processor_factory = _VllmsProcessor()

    @classmethod
    def get_placeholder_str(cls, modality: str, i: int) -> str | None:
        text: str | None = _vllms_class(cls).get_placeholder_str(modality, i)
        return text


VISION_STUBS = {name: type(name, (_TakesImages,), {}) for name in _MODULES}
