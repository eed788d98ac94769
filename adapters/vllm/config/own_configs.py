"""Config classes for the families that transformers lacks. vLLM needs one to start a model."""

from transformers import AutoConfig, PreTrainedConfig

from maxtext_vllm.families import FAMILIES

_CLASSES = {
    name: type(name, (PreTrainedConfig,), {"model_type": name, "__module__": __name__})
    for name, family in FAMILIES.items()
    if not family.in_transformers
}


def __getattr__(name: str) -> type:
    """Returns a class by name, for pickle, when a config comes to the engine's process."""
    if name not in _CLASSES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _CLASSES[name]


def register() -> None:
    for name, config_class in _CLASSES.items():
        AutoConfig.register(name, config_class, exist_ok=True)
