"""Keeps compiled programs on disk, so that only a first start compiles."""

import jax
from jax.experimental.compilation_cache import compilation_cache

from maxtext_vllm.compat.jax.damaged_cache import discard_damaged_entries
from maxtext_vllm.utils import host


def enable_compile_cache() -> None:
    """Turns on JAX's cache on disk, in `JAX_COMPILATION_CACHE_DIR` if JAX was given that."""
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(host.cache_dir() / "xla"))
        compilation_cache.reset_cache()
    # Every stage is small, and by default JAX keeps only programs that took a second to compile.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    discard_damaged_entries()
