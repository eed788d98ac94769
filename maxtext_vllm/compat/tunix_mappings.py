"""Chooses the weight mapping for Tunix's own models, before Tunix starts an engine for them.

Tunix asks only the model, which knows tpu-inference's names or none. This can go when it asks the
engine, or hands the engine the actor.
"""

import functools
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

_MODULE = "tunix.generate.mappings"

type Chooser = Callable[[Any, Callable[[], Any]], dict[str, Any] | None]
"""Given a model and a way to get Tunix's mapping for it: a `MappingConfig`'s fields, or None."""


@functools.cache
def choose_mappings_with(choose: Chooser) -> None:
    """Tunix may be imported later, or never, and this does not import it."""
    if module := sys.modules.get(_MODULE):
        _patch(module, choose)
    else:
        sys.meta_path.insert(0, _PatchOnImport(choose))


def _patch(module: ModuleType, choose: Chooser) -> None:
    from_model = module.MappingConfig.from_model

    def chosen(model: Any, backend: str = "vllm_jax", **overrides: Any) -> Any:
        theirs = functools.partial(from_model, model, backend, **overrides)
        fields = choose(model, theirs) if backend == "vllm_jax" else None
        return theirs() if fields is None else module.MappingConfig(**fields | overrides)

    chosen.__wrapped__ = from_model  # type: ignore[attr-defined]
    module.MappingConfig.from_model = staticmethod(chosen)


class _PatchOnImport(importlib.abc.MetaPathFinder):
    def __init__(self, choose: Chooser) -> None:
        self._choose = choose

    def find_spec(
        self, name: str, path: Any, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            _patch(module, self._choose)

        loader.exec_module = execute_and_patch
        return spec
