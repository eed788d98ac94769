"""Discards a damaged entry of JAX's compilation cache.

JAX never writes over an entry, so it would compile that program at every start. This can go when
JAX replaces what it could not read.
"""

import functools
import logging
from typing import Any

import jax
from etils import epath
from jax._src import compilation_cache

from maxtext_vllm.compat.patch import patch

logger = logging.getLogger(__name__)


@functools.cache
def discard_damaged_entries() -> None:
    patch(compilation_cache, "get_executable_and_time")(_read_or_discard)


def _read_or_discard(read: Any, cache_key: str, *arguments: Any, **options: Any) -> Any:
    try:
        return read(cache_key, *arguments, **options)
    except Exception as error:
        entry = epath.Path(jax.config.jax_compilation_cache_dir) / f"{cache_key}-cache"
        logger.warning("%s is damaged, and will be compiled again: %s", entry, error)
        entry.unlink(missing_ok=True)
        return None, None
