"""Builds the kernels for this processor on first use, and registers them with XLA.

Building here rather than at install time gives each machine its own instruction set and the
headers of the jaxlib that will call it, and lets the package install with no compiler.
"""

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

import jax
import jaxlib

from maxtext_vllm.utils import host

logger = logging.getLogger(__name__)

_SOURCES = Path(__file__).parent / "csrc"
_KERNELS = """
    add_and_norm attention heads lora matmul recurrence reserve sparse_attention top_keys
    tree_attention tree_attention_backward
""".split()


def wanted() -> bool:
    return host.choice("MAXTEXT_VLLM_CPU_KERNELS", "1", "0") == "1"


def available() -> bool:
    """Returns whether the kernels can be called. The first call builds them if need be."""
    return wanted() and _register() is not None


def has_amx() -> bool:
    return bool((library := _register()) and library.maxtext_has_amx())


def has_vnni() -> bool:
    return bool((library := _register()) and library.maxtext_has_vnni())


def has_short_dots() -> bool:
    return bool((library := _register()) and library.maxtext_has_short_dots())


def has_byte_dots() -> bool:
    return bool((library := _register()) and library.maxtext_has_byte_dots())


@functools.cache
def _register() -> ctypes.CDLL | None:
    try:
        library = _load()
    except (OSError, subprocess.CalledProcessError) as error:
        logger.warning(
            "The CPU kernels could not be built, so plain XLA serves instead, more slowly. "
            "Install a C++17 compiler (g++ or clang++), or name one in CXX. Cause: %s",
            getattr(error, "stderr", None) or error,
        )
        return None
    for kernel in _KERNELS:
        name = f"maxtext_{kernel}"
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="cpu")
    library.maxtext_start_threads(host.cpu_threads())
    return library


def _load() -> ctypes.CDLL:
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    flags = ["-std=c++17", "-O2", "-ffp-contract=fast", native]
    flags += ["-shared", "-fPIC", "-pthread", *shlex.split(os.environ.get("CXXFLAGS", ""))]
    digest = hashlib.sha256(repr((flags, jaxlib.__version__)).encode())
    for source in sorted([*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cc")]):
        digest.update(source.read_bytes())
    path = host.cache_dir() / f"kernels-{digest.hexdigest()[:16]}.so"
    with path.with_suffix(".lock").open("w") as lock:
        with contextlib.suppress(OSError):  # With no locks, each process builds its own.
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not _is_whole(path):
            _build(path, flags)
    return ctypes.CDLL(str(path))


def _is_whole(path: Path) -> bool:
    """Returns whether the file ends with its own digest. A damaged library can kill the process."""
    with contextlib.suppress(OSError):
        return (stored := path.read_bytes())[-32:] == hashlib.sha256(stored[:-32]).digest()
    return False


def _build(path: Path, flags: list[str]) -> None:
    logger.info("Building the CPU kernels for this processor, once.")
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        built = Path(folder, path.name)
        command = [*shlex.split(os.environ.get("CXX", "c++")), *flags]
        command += ["-isystem", jax.ffi.include_dir(), str(_SOURCES / "handlers.cc")]
        subprocess.run([*command, "-o", str(built)], check=True, capture_output=True, text=True)
        code = built.read_bytes()
        built.write_bytes(code + hashlib.sha256(code).digest())
        built.replace(path)
