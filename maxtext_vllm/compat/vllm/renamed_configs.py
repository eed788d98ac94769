"""vLLM serves some models with a config class of transformers', which it renames for the process.

After Kimi K2, DeepSeek V3 is saved as `kimi_k2` and loads with random experts. Here vLLM gets a
subclass to rename. This can go when `_register_config_class` stops renaming its argument.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from transformers import AutoConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING, CONFIG_MAPPING_NAMES
from vllm.transformers_utils import config as vllm_config
from vllm.transformers_utils import configs

from maxtext_vllm.compat.patch import patch

_BORROWED = {
    model_type: name
    for model_type, name in vllm_config._CONFIG_REGISTRY.items()
    if configs._CLASS_TO_MODULE.get(name) == "transformers"
}


@functools.cache
def _subclass(model_type: str) -> Any:
    """Returns a subclass of the config class that vLLM borrows for `model_type`.

    It has its parent's `__name__`, by which transformers finds a model and a tokenizer.
    """
    parent = getattr(configs, _BORROWED[model_type])
    names = {"model_type": model_type, "__module__": __name__, "__qualname__": model_type}
    return type(parent.__name__, (parent,), names)


def __getattr__(name: str) -> Any:
    """Returns a subclass by name, for pickle, when a config comes to the engine's process."""
    if name not in _BORROWED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _subclass(name)


def keep_transformers_names() -> None:
    from vllm.tokenizers import registry as tokenizers

    @patch(vllm_config.HFConfigParser, "parse")
    def parse(original: Any, *args: Any, **kwargs: Any) -> Any:
        with _transformers_keeps_its_classes():
            return original(*args, **kwargs)

    @patch(tokenizers, "_maybe_register_hf_config")
    def register(original: Any, config: Any) -> None:
        with _transformers_keeps_its_classes():
            original(config)

    registry = vllm_config._CONFIG_REGISTRY
    for model_type in _BORROWED:
        if registry[model_type].model_type != model_type:
            registry[model_type] = _subclass(model_type)


@contextlib.contextmanager
def _transformers_keeps_its_classes() -> Iterator[None]:
    """Registers transformers' own config classes again on leaving.

    When `hf_overrides` changes the type, vLLM gives the subclass its parent's place too. And for
    some types it registers a class of its own, with which transformers cannot build the model.
    """
    try:
        yield
    finally:
        for name in _BORROWED.values():
            parent = getattr(configs, name)
            AutoConfig.register(parent.model_type, parent, exist_ok=True)
        for model_type in vllm_config._CONFIG_REGISTRY.keys() & CONFIG_MAPPING_NAMES.keys():
            CONFIG_MAPPING._extra_content.pop(model_type, None)
