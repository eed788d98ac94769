"""On PYTHONPATH, this logs what each process imports, and stops what would leave the machine.

Its other WATCH_ variables inject faults, and a GPU's device node.
"""

import os
import sys
import threading

_LOCAL = (None, "", "localhost", "127.0.0.1", "::1")


def _log(line):
    with open(os.environ["WATCH_LOG"], "a") as log:
        log.write(f"{os.getpid()} {line}\n")


class _Imports:
    @staticmethod
    def find_spec(name, path=None, target=None):
        # A submodule, since a top-level name may only be probed for.
        if name.startswith(("tpu_inference.", "maxtext_vllm.adapters.vllm.")):
            _log(f"import {name}")


def _watch(event, arguments):
    host = None
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    if host not in _LOCAL:
        _log(f"outside {host}")
        raise OSError(f"{host} is not this machine")


def _kill_thread_on_demand(target):
    """The thread that runs this function dies at its first call after the file `kill` appears."""
    trigger = os.path.join(os.path.dirname(os.environ["WATCH_LOG"]), "kill")

    def profile(frame, event, argument):
        caller = {"c_call": frame, "call": frame.f_back}.get(event)
        if caller and caller.f_code.co_name == target and os.path.exists(trigger):
            raise MemoryError("injected by the test")

    threading.setprofile(profile)


def _show_gpu_node():
    stat = os.stat

    def stat_with_node(path, **options):
        return stat(os.devnull if str(path) == "/dev/nvidiactl" else path, **options)

    os.stat = stat_with_node


def _log_what_jax_starts_with(event, arguments):
    if event == "exec" and "jax_plugins/xla_cuda" in getattr(arguments[0], "co_filename", ""):
        names = ("CUDA_VISIBLE_DEVICES", "XLA_CLIENT_MEM_FRACTION")
        _log(f"cuda {' '.join(str(os.environ.get(name)) for name in names)}")


if "WATCH_KILL_THREAD" in os.environ:
    _kill_thread_on_demand(os.environ["WATCH_KILL_THREAD"])
if "WATCH_GPU_NODE" in os.environ:
    _show_gpu_node()
    sys.addaudithook(_log_what_jax_starts_with)
sys.meta_path.insert(0, _Imports)
sys.addaudithook(_watch)
