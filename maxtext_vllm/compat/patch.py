"""Replaces a function of another package, and fails loudly if that package has renamed it."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any


def patch[F: Callable[..., Any]](owner: Any, name: str) -> Callable[[F], F]:
    """Returns a decorator that puts a function in place of `owner.name`.

    The function is given the original first. `owner` is a module, a class or an object. A class
    method stays bound to `owner`.
    """
    original = getattr(owner, name)
    takes_no_self = inspect.isclass(owner) and inspect.ismethod(original)

    def install(replacement: F) -> F:
        @functools.wraps(original, updated=())
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, staticmethod(wrapper) if takes_no_self else wrapper)
        return replacement

    return install


def replace(owner: Any, name: str, value: Any) -> Any:
    """Sets `owner.name`, which must exist, and returns what it was."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    return original


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replaces `owner.name` for a while."""
    original = replace(owner, name, value)
    try:
        yield
    finally:
        replace(owner, name, original)


def copy_with[T](value: T, **attributes: Any) -> T:
    """Returns a shallow copy of another package's object, which must have these attributes."""
    changed = copy.copy(value)
    for name, attribute in attributes.items():
        replace(changed, name, attribute)
    return changed
