"""What this machine offers, read without starting JAX."""

import contextlib
import ctypes
import functools
import hashlib
import math
import os
import platform
import socket
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from maxtext_vllm.errors import ConfigError
from maxtext_vllm.utils.integers import cdiv

_CGROUP = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_HUGE_PAGE = 2 << 20
_MADV_COLLAPSE = 25
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8
_TPU_PCI_IDS = "0x0027 0x0056 0x005e 0x0062 0x0063 0x006f 0x0076 0x007c 0x0083".split()
_TWO_DEVICE_TPUS = "0x0027", "0x0076", "0x0083"  # v3, TPU7x and TPU8i.
_PCI_DEVICES = Path("/sys/bus/pci/devices")


class TpuChips(NamedTuple):
    total: int
    devices_each: int  # As JAX counts them.


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def on_tpu() -> bool:
    """Returns whether JAX will run on a TPU."""
    platforms = os.environ.get("JAX_PLATFORMS", "").lower()
    if "proxy" in platforms:
        return True
    if platforms and "tpu" not in platforms:
        return False
    return has_tpu_chips()


def has_tpu_chips() -> bool:
    return tpu_chips().total > 0


def tpu_chips() -> TpuChips:
    """Counts the TPU chips on the PCI bus, since starting JAX here would claim them."""
    kinds = {
        device.stem: kind  # The functions of one chip differ only in the address's suffix.
        for device in _PCI_DEVICES.glob("*")
        if _read(device / "vendor") == "0x1ae0"
        and (kind := _read(device / "device")) in _TPU_PCI_IDS
    }
    return TpuChips(len(kinds), 2 if set(kinds.values()) & set(_TWO_DEVICE_TPUS) else 1)


def stay_off_the_network() -> None:
    """Answers what libtpu and tpu-inference would ask a cloud metadata server, if there is no TPU.

    JAX starts libtpu wherever it is installed, and tpu-inference asks with no time-out.
    """
    answers = {"TPU_NAME": "none", "TPU_ACCELERATOR_TYPE": "none", "TPU_WORKER_ID": "0"}
    if not on_tpu():
        for name, value in (answers | {"TPU_SKIP_MDS_QUERY": "1"}).items():
            os.environ[name] = os.environ.get(name) or value


def address_toward(name: str, port: int) -> str:
    """Returns this host's address on the route to another. Nothing is sent."""
    family, *_, endpoint = socket.getaddrinfo(name, port)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(endpoint)
        return str(probe.getsockname()[0])


def choice(name: str, *options: str) -> str:
    """Returns an environment variable that must be one of `options`, by default the first."""
    if (value := os.environ.get(name) or options[0]) not in options:
        raise ConfigError(f"{name} must be {' or '.join(options)}, not {value!r}.")
    return value


def count(name: str, default: int) -> int:
    """Returns an environment variable that must be a positive integer."""
    if not (value := os.environ.get(name)):
        return default
    if not value.isdecimal() or int(value) < 1:
        raise ConfigError(f"{name} must be 1 or more, not {value!r}.")
    return int(value)


def cpu_threads() -> int:
    """Returns how many threads to compute on: the physical cores, within the affinity and quota."""
    if threads := count("MAXTEXT_VLLM_CPU_THREADS", 0):
        return threads
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for group in _cgroups("cpu"):
        version_1 = [_read(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        quota, period = _read(group / "cpu.max").split() or version_1
        if quota.isdecimal():
            limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def memory() -> tuple[int, int]:
    """Returns the total and the available bytes, within a container's limit if there is one."""
    machine = psutil.virtual_memory()
    total = machine.total
    available = machine.available
    for group in _cgroups("memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdecimal() and int(limit) < machine.total:
            usage = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            used = int(usage.get("anon") or usage.get("total_rss") or usage.get("rss") or 0)
            total = min(total, int(limit))
            available = min(available, int(limit) - used)
    return total, available


def _cgroups(controller: str) -> set[Path]:
    """Returns this process's cgroups, of version 1 and 2, and all above them. Any may limit it."""
    groups = {_CGROUP, _CGROUP / controller, _CGROUP / "cpu,cpuacct"}
    for line in _read(_OWN_CGROUPS).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(name.lstrip("/"))
            groups |= {_CGROUP / controllers / level for level in (own, *own.parents)}
    return groups


def return_freed_memory() -> None:
    """Gives freed memory back to the system.

    glibc keeps freed blocks of up to 32 MiB, such as a checkpoint's chunks and layers.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def share_one_heap() -> None:
    """Has threads that start from now on share glibc's heap, and so reuse what the others free."""
    _tune_malloc(_M_ARENA_MAX, 1)


@contextlib.contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """Has glibc keep even large buffers when they are freed, for a while.

    XLA's CPU programs allocate at each call, and a fresh buffer costs a page fault for each 4 KiB.
    For good, it would take in the KV cache, whose untouched pages would then come into use.
    """
    _tune_malloc(_M_TRIM_THRESHOLD, 2**31 - 1)
    _tune_malloc(_M_MMAP_THRESHOLD, 2**30)
    try:
        yield
    finally:
        _tune_malloc(_M_MMAP_THRESHOLD, 2**25)  # Where glibc's own would have settled.


def keep_temporaries() -> None:
    """Has glibc keep a serving step's temporaries for the next, which saves their page faults."""
    _tune_malloc(_M_MMAP_THRESHOLD, 2**25)
    _tune_malloc(_M_TRIM_THRESHOLD, 2**28)
    _tune_malloc(_M_TOP_PAD, 2**26)


def _tune_malloc(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)


def use_huge_pages(spans: Iterable[tuple[int, int]]) -> None:
    """Asks Linux, in the background, to back each (address, bytes) with huge pages.

    A stream of reads then seldom waits for an address's translation. The contents stay as they are,
    so it does no harm if the memory is freed meanwhile, or if the kernel is too old to know how.
    """
    pages = {p for at, size in spans for p in range(at // _HUGE_PAGE, cdiv(at + size, _HUGE_PAGE))}

    def collapse() -> None:
        madvise = ctypes.CDLL(None).madvise
        for page in sorted(pages):
            start = ctypes.c_void_p(page * _HUGE_PAGE)
            size = ctypes.c_size_t(_HUGE_PAGE)
            madvise(start, size, _MADV_COLLAPSE)

    if sys.platform == "linux":
        threading.Thread(target=collapse, daemon=True).start()


def processor() -> str:
    """Returns a name that is the same for processors with the same instructions."""
    lines = _read(Path("/proc/cpuinfo")).splitlines()
    features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return f"{platform.machine()}-{hashlib.sha256(features.encode()).hexdigest()[:8]}"


def cache_dir() -> Path:
    """Returns the folder for compiled code. Machines that share a home get one per processor."""
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = os.environ.get("MAXTEXT_VLLM_CACHE") or f"{caches}/maxtext-vllm"
    folder = Path(root).expanduser() / processor()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else Path(_scratch().name)


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="maxtext-vllm-")
