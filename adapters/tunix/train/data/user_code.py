"""Loads the user's functions, and says where one failed."""

import asyncio
import concurrent
import contextlib
import functools
import hashlib
import importlib
import importlib.util
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from maxtext_vllm.errors import ConfigError, suggest


@contextlib.contextmanager
def blaming(what: str) -> Iterator[None]:
    """Turns an error in the user's code into a `ConfigError` with their part of the traceback."""
    try:
        yield
    except Exception as error:
        libraries = (str(each.__path__[0]) for each in (importlib, asyncio, concurrent))
        ours = (str(Path(__file__).parents[1]), "<frozen", *libraries)
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if not frame.filename.startswith(ours)]
        lines = [*traceback.format_list(theirs), *traceback.format_exception_only(error)]
        raise ConfigError(f"{what} failed:\n{''.join(lines).rstrip()}") from error


def load_module(name: str) -> ModuleType:
    """Imports a Python file, or a module as `python -m` finds it.

    A file may import those beside it.
    """
    if not name.endswith(".py"):
        _search(Path.cwd())
        with blaming(f"Importing {name}"):
            return importlib.import_module(name)
    path = Path(name).expanduser().resolve()
    spec = importlib.util.spec_from_file_location(f"train_rl_{path.stem}", path)
    if not (path.is_file() and spec and spec.loader):
        raise ConfigError(f"Found no Python file {name!r}. Give its path from {Path.cwd()}.")
    _search(path.parent)
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # Dataclasses and pickle look a module up by its name.
    with blaming(f"Importing {name}"):
        spec.loader.exec_module(module)
    return module


def function_in(module: ModuleType, name: str) -> Callable[..., Any]:
    function = getattr(module, name, None)
    if not callable(function):
        raise ConfigError(
            f"{module.__file__} has no function {name!r}.{suggest(name, dir(module))}"
        )
    return function


def source(modules: Iterable[ModuleType]) -> bytes:
    return b"".join(Path(each.__file__).read_bytes() for each in modules if each.__file__)


def digest(modules: Iterable[ModuleType]) -> str:
    return hashlib.sha256(source(modules)).hexdigest()[:16]


def awaited(result: Any) -> Any:
    """Returns what an async function gives, or any other function's result as it is."""
    if not inspect.iscoroutine(result):
        return result
    return asyncio.run_coroutine_threadsafe(result, _event_loop()).result()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """There is only one, since a client that a function keeps belongs to its first."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _search(folder: Path) -> None:
    """Puts a folder last on `sys.path`, so that a user's file never stands in for a library."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
