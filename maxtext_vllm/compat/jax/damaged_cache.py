"""Discards a damaged entry of JAX's compilation cache.

JAX never writes over an entry, so it would compile that program at every start. This can go when
JAX replaces what it could not read.
"""

import logging
from typing import Any

import jax
from etils import epath
from jax._src import compilation_cache

logger = logging.getLogger(__name__)

_read = compilation_cache.get_executable_and_time


def discard_damaged_entries() -> None:
    compilation_cache.get_executable_and_time = _read_or_discard


def _read_or_discard(cache_key: str, *arguments: Any, **options: Any) -> Any:
    try:
        return _read(cache_key, *arguments, **options)
    except Exception as error:
        entry = epath.Path(jax.config.jax_compilation_cache_dir) / f"{cache_key}-cache"
        logger.warning("%s is damaged, and will be compiled again: %s", entry, error)
        entry.unlink(missing_ok=True)
        return None, None
