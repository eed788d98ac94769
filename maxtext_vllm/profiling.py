"""MaxText's `profiler` setting, for the functions that decode a prompt."""

import contextlib
import logging
import posixpath
from typing import Any

from maxtext_vllm.config import Config
from maxtext_vllm.errors import ConfigError

logger = logging.getLogger(__name__)


def profiler(config: Config) -> contextlib.AbstractContextManager[Any]:
    """Returns a context manager that traces its block. Call this early: it checks the setting."""
    if not config.profiler:
        return contextlib.nullcontext()
    if config.profiler != "xplane":
        raise ConfigError(f"profiler={config.profiler!r} is not implemented. Use xplane.")
    import jax

    base = config.unused.get("base_output_directory") or "maxtext_output"
    folder = posixpath.join(base, str(config.unused.get("run_name") or ""), "tensorboard")
    logger.info("The profile will be in %s.", folder)
    return jax.profiler.trace(folder)
