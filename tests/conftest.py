import collections
import compileall
import functools
import gc
import logging
import os
import sys

import absl.logging
import pytest
from hypothesis import HealthCheck, settings

from tests.helpers import ROOT, offline

offline.apply()
gc.set_threshold(50_000, 10, 100)  # Tracing makes many objects, and few cycles.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# Tiny models spend their time compiling. A real model's servers are optimised as usual.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# Each core has a test of its own, and torch's threads would spin while they wait for one.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# An engine's start closes every log handler, and this one would close pytest's own stderr.
absl.logging.get_absl_handler().python_handler.stream = sys.__stderr__

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_sessionstart(session):
    """The tests start many processes, each of which might have to compile our source."""
    if not hasattr(session.config, "workerinput"):
        for folder in "maxtext_vllm", "adapters", "weights", "tests/helpers":
            compileall.compile_dir(ROOT / folder, quiet=1)


def pytest_collection_modifyitems(items):
    """The manual and mostly slow files go first, so that no core is left to finish one alone."""
    files = collections.defaultdict(list)
    for item in items:
        files[item.path].append(item.get_closest_marker("slow") is not None)
    items.sort(key=lambda item: -sum(files[item.path]) / len(files[item.path]))
    items.sort(key=lambda item: item.path.name != "test_manual.py")


_freeze, _unfreeze = gc.freeze, gc.unfreeze


@pytest.fixture(scope="module", autouse=True)
def _few_objects_to_collect(request, _room_for_the_next_file):
    """An engine's start and end each walk every object, nearly all of them modules and programs."""
    gc.collect()
    _freeze()
    with pytest.MonkeyPatch.context() as patches:
        for name in () if request.node.get_closest_marker("real_gc") else ("freeze", "unfreeze"):
            patches.setattr(gc, name, lambda: None)
        yield


@pytest.fixture(scope="session", autouse=True)
def _compile_cache():
    from maxtext_vllm.runtime.compilation.compile_cache import enable_compile_cache

    enable_compile_cache()


def drop_programs(mappings):
    """JAX keeps each program that it has compiled, and each kernel of one is mapped on its own.

    Linux allows a process 65,530 mappings, and XLA hangs when they run out.
    """
    import jax

    from maxtext_vllm.compat.jax import compiled_programs

    if compiled_programs.mappings()[0] > mappings:
        jax.clear_caches()
        _unfreeze()
        gc.collect()


@pytest.fixture(scope="module", autouse=True)
def _room_for_the_next_file():
    yield
    drop_programs(mappings=15_000)


@pytest.fixture(autouse=True)
def _room_for_the_next_test():
    """Rarely, since the tests of a file may share an engine that has been warmed up."""
    yield
    drop_programs(mappings=40_000)


@pytest.fixture(scope="module", autouse=True)
def _vllms_log_as_it_was():
    """A command that runs in this process sets these, which later files would inherit."""
    names = "VLLM_LOGGING_LEVEL", "VLLM_LOGGING_STREAM"
    before = {name: os.environ[name] for name in names if name in os.environ}
    yield
    for name in names:
        os.environ.pop(name, None)
    os.environ.update(before)


@pytest.fixture
def log(caplog, monkeypatch):
    """This package's messages, whatever an earlier engine or command has done to its logger."""
    logger = logging.getLogger("maxtext_vllm")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, logger.name)
    return caplog


@pytest.fixture(scope="session")
def smollm():
    """The folder of a real model, downloaded on first use."""
    from benchmarks.common import MODEL, downloaded

    return str(downloaded(MODEL))


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """A folder with a tiny model, a tokenizer, and two end tokens."""
    from tests.helpers import models

    folder = models.copy_of("llama3.1", tmp_path_factory.mktemp("tiny") / "llama")
    models.write_tokenizer(folder)
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 3]}')
    return folder


@pytest.fixture
def compilations():
    """The names of the programs that JAX compiles, or fetches from disk, during a test."""
    import jax

    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def simulate_gpus(tmp_path, monkeypatch):
    """Gives a function that puts GPUs in this process's sight, though not in JAX's."""
    import ctypes

    import jax
    import pynvml

    from maxtext_vllm.utils import nvidia
    from tests.helpers import gpus

    jax.devices()
    platforms = jax.config.jax_platforms
    jax.config.update("jax_platforms", None)
    hidden = ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
    kept = {k: v for k, v in os.environ.items() if k not in hidden and "MEM_FRACTION" not in k}
    monkeypatch.setattr(os, "environ", kept)

    def simulate(**driver):
        library = ctypes.CDLL(gpus.build_driver(tmp_path, **driver))
        monkeypatch.setattr(pynvml, "nvmlLib", library)
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        monkeypatch.setattr(nvidia, "_DRIVER_NODES", (tmp_path,))
        return library

    yield simulate
    jax.config.update("jax_platforms", platforms)


@pytest.fixture(scope="session")
def tiny_vision(tmp_path_factory):
    from tests.helpers import vision_models

    @functools.cache
    def folder(name, seed=0):
        return vision_models.write(name, tmp_path_factory.mktemp("vision"), seed)

    return folder
