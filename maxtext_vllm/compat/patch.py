"""Replaces a function of another package, and fails loudly if that package has renamed it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def patch[F: Callable[..., Any]](owner: Any, name: str) -> Callable[[F], F]:
    """The decorated function is called in place of `owner.name`, and is given the original first.

    `owner` is a module, a class or an object. A class method stays bound to `owner`.
    """
    original = getattr(owner, name)
    takes_no_self = inspect.isclass(owner) and inspect.ismethod(original)

    def install(replacement: F) -> F:
        @functools.wraps(original, updated=())
        def patched(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, staticmethod(patched) if takes_no_self else patched)
        return replacement

    return install
