"""Chooses the weight mapping for Tunix's own models, before Tunix starts an engine for them.

Tunix asks only the model, which knows tpu-inference's names or none. This can go when it asks the
engine, or hands the engine the actor.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from maxtext_vllm.compat.on_import import when_imported
from maxtext_vllm.compat.patch import patch

_MODULE = "tunix.generate.mappings"

type Chooser = Callable[[Any, Callable[[], Any]], dict[str, Any] | None]
"""Takes a model and a way to get Tunix's mapping. Returns a `MappingConfig`'s fields, or None."""


@functools.cache
def choose_mappings_with(choose: Chooser) -> None:
    """Has `choose` pick the mappings once Tunix is imported. This does not import it."""
    when_imported(_MODULE, lambda module: _patch(module, choose))


def _patch(module: ModuleType, choose: Chooser) -> None:
    @patch(module.MappingConfig, "from_model")
    def chosen(from_model: Any, model: Any, backend: str = "vllm_jax", **overrides: Any) -> Any:
        theirs = functools.partial(from_model, model, backend, **overrides)
        fields = choose(model, theirs) if backend == "vllm_jax" else None
        return theirs() if fields is None else module.MappingConfig(**fields | overrides)
