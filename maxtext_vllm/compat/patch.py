"""Replaces a function of another package, and fails loudly if that package has renamed it."""

import functools
from collections.abc import Callable
from typing import Any


def patch[F: Callable[..., Any]](owner: Any, name: str) -> Callable[[F], F]:
    """The decorated function is called in place of `owner.name`, and is given the original first.

    `owner` is a module, a class or an object.
    """
    original = getattr(owner, name)

    def install(replacement: F) -> F:
        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, patched)
        return replacement

    return install
