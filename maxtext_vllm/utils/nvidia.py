"""This machine's NVIDIA GPUs, read without starting JAX or CUDA.

`vllm serve` forks its engine, and CUDA does not survive a fork. So this asks NVML, and shuts it
down after each question.
"""

import contextlib
import importlib.util
import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from maxtext_vllm.errors import ConfigError
from maxtext_vllm.utils import host

_DRIVER_NODES = (Path("/dev/nvidiactl"), Path("/dev/nvidia0"))
_WSL_NODE = Path("/dev/dxg")  # It stands for a GPU of any maker.
_PLUGINS = ("jax_cuda12_plugin", "jax_cuda13_plugin")
_REMEDY = (
    'Install the extra, with `pip install ".[cuda]"` in a clone, and check that `nvidia-smi` '
    "works. To run on the CPU instead, set JAX_PLATFORMS=cpu."
)
_LISTED = "Check CUDA_VISIBLE_DEVICES against `nvidia-smi -L`."


def has_device_node() -> bool:
    """Returns whether a GPU has a device node. With none, JAX does not try to start CUDA."""
    return any(node.exists() for node in (*_DRIVER_NODES, _WSL_NODE))


def has_visible_gpu() -> bool:
    """Returns whether there is a GPU that CUDA_VISIBLE_DEVICES does not hide, working or not."""
    if not has_device_node() or _listed_gpus() == []:
        return False
    try:
        with _nvml() as nvml:
            return bool(nvml.nvmlDeviceGetCount())
    except ConfigError:  # A broken driver must not pass for a machine with no GPU.
        return any(node.exists() for node in _DRIVER_NODES)


def expected() -> bool:
    """Returns whether the model is meant to run on an NVIDIA GPU."""
    if platforms := _chosen_platforms():
        return platforms.startswith(("cuda", "gpu"))
    return has_visible_gpu() and not host.on_tpu()


def require_plugin_installed() -> None:
    if expected() and not any(map(importlib.util.find_spec, _PLUGINS)):
        raise ConfigError(f"An NVIDIA GPU needs JAX's CUDA plugin, which is missing. {_REMEDY}")


def require_plugin_started(platform: str) -> None:
    """Raises if JAX fell back from an expected GPU to the CPU, which it does with no error.

    `platform` is that of JAX's default backend.
    """
    if platform == "cpu" and expected():
        require_plugin_installed()
        raise ConfigError(
            "This machine has an NVIDIA GPU, but JAX's CUDA plugin did not start. JAX has logged "
            f"the cause above. {_REMEDY}"
        )


@contextlib.contextmanager
def explain_failed_start() -> Iterator[None]:
    """Adds the remedy to JAX's error if CUDA fails. Put it round the call that starts JAX."""
    try:
        yield
    except RuntimeError as error:
        if not expected():
            raise
        raise ConfigError(f"JAX's CUDA plugin did not start: {error}\n{_REMEDY}") from error


def visible_gpus() -> list[str]:
    """Returns the GPUs in CUDA's order, as CUDA_VISIBLE_DEVICES names them: number, UUID or MIG."""
    if (listed := _listed_gpus()) is not None:
        return listed
    with _nvml() as nvml:
        return [str(index) for index in range(nvml.nvmlDeviceGetCount())]


def total_memory(index: int) -> int:
    """Returns the bytes of memory of the index-th visible GPU or MIG instance."""
    with _nvml() as nvml:
        handle = _handle(nvml, index)
        try:
            return int(nvml.nvmlDeviceGetMemoryInfo(handle).total)
        except nvml.NVMLError_NotSupported:  # An integrated GPU uses the host's memory.
            return host.memory()[0]


def device_name(index: int) -> str:
    with _nvml() as nvml:
        return str(nvml.nvmlDeviceGetName(_handle(nvml, index)))


def _chosen_platforms() -> str:
    """Returns the JAX platforms chosen by the environment, or with `jax.config.update`."""
    config = getattr(sys.modules.get("jax"), "config", None)
    choices = (
        os.environ.get("JAX_PLATFORMS"),
        getattr(config, "jax_platforms", None),
        os.environ.get("JAX_PLATFORM_NAME"),
    )
    return next(filter(None, choices), "").lower()


def _listed_gpus() -> list[str] | None:
    """Returns the entries of CUDA_VISIBLE_DEVICES, or None if it is unset.

    CUDA reads the list up to its first entry that names no GPU, such as -1.
    """
    if (value := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    entries = map(str.strip, value.split(","))
    return list(itertools.takewhile(_names_a_gpu, entries))


def _names_a_gpu(entry: str) -> bool:
    return entry.isdecimal() or entry.startswith(("GPU-", "MIG-"))


@contextlib.contextmanager
def _nvml() -> Iterator[ModuleType]:
    import pynvml  # Not at the top: every process imports this file, and few have a GPU.

    try:
        pynvml.nvmlInit()
        try:
            yield pynvml
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise ConfigError(
            f"NVIDIA's driver could not describe the GPU: {error}. Check that `nvidia-smi` works "
            "and lists what CUDA_VISIBLE_DEVICES names, or set JAX_PLATFORMS=cpu."
        ) from error


def _handle(nvml: ModuleType, index: int) -> Any:
    gpus = visible_gpus()
    if not 0 <= index < len(gpus):
        raise ConfigError(f"GPU {index} is not among the {len(gpus)} visible. {_LISTED}")
    name = gpus[index]
    if name.startswith("MIG-"):
        return nvml.nvmlDeviceGetHandleByUUID(name)
    if name.isdecimal():
        _require_nvmls_numbering(nvml)
        card = nvml.nvmlDeviceGetHandleByIndex(int(name))
    else:  # CUDA takes any unique beginning of a UUID.
        cards = [card for card in _cards(nvml) if nvml.nvmlDeviceGetUUID(card).startswith(name)]
        if len(cards) != 1:
            raise ConfigError(f"{name} matches {len(cards)} GPUs. {_LISTED}")
        card = cards[0]
    return _first_mig_instance(nvml, card) or card


def _cards(nvml: ModuleType) -> list[Any]:
    """Returns the handle of each GPU, without those that a job's cgroup denies."""
    cards = []
    for index in range(nvml.nvmlDeviceGetCount()):
        with contextlib.suppress(nvml.NVMLError):
            cards.append(nvml.nvmlDeviceGetHandleByIndex(index))
    return cards


def _first_mig_instance(nvml: ModuleType, card: Any) -> Any | None:
    """Returns a partitioned card's first MIG instance, which is the one that CUDA uses, or None."""
    with contextlib.suppress(nvml.NVMLError):
        for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
            with contextlib.suppress(nvml.NVMLError):
                return nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index)
    return None


def _require_nvmls_numbering(nvml: ModuleType) -> None:
    """Makes CUDA number unlike GPUs as NVML does. Raises if CUDA_DEVICE_ORDER says otherwise.

    By default CUDA puts the fastest GPUs first, and memory would be sized for the wrong one.
    """
    names = {nvml.nvmlDeviceGetName(card) for card in _cards(nvml)}
    if len(names) <= 1:
        return
    order = os.environ["CUDA_DEVICE_ORDER"] = os.environ.get("CUDA_DEVICE_ORDER") or "PCI_BUS_ID"
    if order != "PCI_BUS_ID":
        raise ConfigError(
            f"This machine's GPUs differ, and with CUDA_DEVICE_ORDER={order} a number does not "
            "say which is meant. Unset it, or give UUIDs in CUDA_VISIBLE_DEVICES."
        )
