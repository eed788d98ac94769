"""What this machine offers, read without starting JAX."""

import contextlib
import ctypes
import functools
import hashlib
import math
import os
import platform
import tempfile
from pathlib import Path

import psutil

from maxtext_vllm.errors import ConfigError

_CGROUP = Path("/sys/fs/cgroup")


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def switch(name: str, *, default: bool) -> bool:
    """An environment variable that is 0 or 1."""
    value = os.environ.get(name) or str(int(default))
    if value not in ("0", "1"):
        raise ConfigError(f"{name} must be 0 or 1, not {value!r}.")
    return value == "1"


def cpu_threads() -> int:
    """Threads worth computing on: physical cores, within this process's affinity and quota."""
    if value := os.environ.get("MAXTEXT_VLLM_CPU_THREADS"):
        if not value.isdecimal() or int(value) < 1:
            raise ConfigError(f"MAXTEXT_VLLM_CPU_THREADS must be 1 or more, not {value!r}.")
        return int(value)
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    quota, _, period = _read(_CGROUP / "cpu.max").partition(" ")
    if quota.isdecimal():
        limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def memory() -> tuple[int, int]:
    """Total and available bytes, within a container's limit if there is one."""
    machine = psutil.virtual_memory()
    limit = _read(_CGROUP / "memory.max")
    if not limit.isdecimal() or int(limit) >= machine.total:
        return machine.total, machine.available
    usage = dict(line.split() for line in _read(_CGROUP / "memory.stat").splitlines())
    return int(limit), min(machine.available, int(limit) - int(usage.get("anon", 0)))


def return_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MiB, such as a checkpoint's chunks and layers."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def cache_dir() -> Path:
    """Where compiled code is kept. Machines that share a home get a folder for each processor."""
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = os.environ.get("MAXTEXT_VLLM_CACHE") or f"{caches}/maxtext-vllm"
    lines = _read(Path("/proc/cpuinfo")).splitlines()
    features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    digest = hashlib.sha256(features.encode()).hexdigest()[:8]
    folder = Path(root).expanduser() / f"{platform.machine()}-{digest}"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else Path(_scratch().name)


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="maxtext-vllm-")
