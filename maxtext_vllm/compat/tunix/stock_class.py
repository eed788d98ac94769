"""Has `rollout_engine="vllm"` make a subclass of Tunix's `VllmRollout`, for some actors.

Tunix names the class itself, and that class gives every row one seed, pads with a token of the
vocabulary, adds a BOS of its own, and takes the dtype and sampling defaults from a folder. This can
go when it does none of these.

The base class is patched because vLLM loads our plugin while `VllmRollout`'s module is still being
imported. If Tunix renames that class, `SyncingRunner` refuses the first sync.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from maxtext_vllm.compat.on_import import when_imported
from maxtext_vllm.compat.patch import patch

_STOCK = "tunix.rl.rollout.vllm_rollout.VllmRollout"

type Chooser = Callable[[Any], type | None]
"""Takes an argument of the constructor. Returns a `VllmRollout` subclass if it is such an actor."""


@functools.cache
def choose_class_with(choose: Chooser) -> None:
    def change(module: ModuleType) -> None:
        @patch(module.BaseRollout, "__new__")
        def new(original: Any, cls: type, *args: Any, **kwargs: Any) -> Any:
            if any(f"{base.__module__}.{base.__name__}" == _STOCK for base in cls.__mro__):
                chosen = next(filter(None, map(choose, [*args, *kwargs.values()])), cls)
                cls = _with_base(cls, chosen)
            return original(cls)

    when_imported("tunix.rl.rollout.base_rollout", change)


@functools.cache
def _with_base(cls: type, base: type) -> type:
    """Returns a class that is both `cls` and `base`.

    A user's own subclass keeps its methods, and reaches `base` through `super()`.
    """
    if issubclass(cls, base):
        return cls
    return base if issubclass(base, cls) else type(cls.__name__, (cls, base), {})
