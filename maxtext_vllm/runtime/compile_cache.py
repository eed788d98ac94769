"""Keeps compiled programs on disk, so that only a first start compiles."""

import logging
from typing import Any

import jax
from etils import epath
from jax._src import compilation_cache

from maxtext_vllm import host

logger = logging.getLogger(__name__)

_read = compilation_cache.get_executable_and_time


def enable_compile_cache() -> None:
    """A folder already given to JAX (`JAX_COMPILATION_CACHE_DIR`) is the one used."""
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(host.cache_dir() / "xla"))
        compilation_cache.reset_cache()
    # Every stage is small, and by default JAX keeps only programs that took a second to compile.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.get_executable_and_time = _read_or_discard


def _read_or_discard(cache_key: str, *arguments: Any, **options: Any) -> Any:
    """JAX never writes over an entry, so it would compile a damaged one at every start.

    This patch can go when JAX replaces what it could not read.
    """
    try:
        return _read(cache_key, *arguments, **options)
    except Exception as error:
        entry = epath.Path(jax.config.jax_compilation_cache_dir) / f"{cache_key}-cache"
        logger.warning("%s is damaged, and will be compiled again: %s", entry, error)
        entry.unlink(missing_ok=True)
        return None, None
