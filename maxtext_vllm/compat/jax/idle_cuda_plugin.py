"""Keeps JAX's CUDA plugin quiet where there is no GPU for it.

The plugin's check of CUDA's versions starts the driver, and JAX logs the failure as a traceback.
This can go when the plugin skips that check where there is no GPU.
"""

import logging
import os

from maxtext_vllm.utils import nvidia

_COMPLAINTS = ("jax_plugins.xla_cuda", "An NVIDIA GPU may be present")


def silence_without_gpu() -> None:
    """Silences the plugin's complaints about a missing GPU. Call it before JAX starts."""
    if nvidia.has_device_node():
        # With the check skipped, JAX would go on to start a hidden GPU, and raise an error.
        logging.getLogger("jax._src.xla_bridge").addFilter(_matters)
    else:
        # The plugin then registers too, which compiling for a GPU needs.
        os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")


def _matters(record: logging.LogRecord) -> bool:
    if record.levelno < logging.WARNING:
        return True
    about_cuda = any(complaint in record.getMessage() for complaint in _COMPLAINTS)
    return not about_cuda or nvidia.has_visible_gpu()
