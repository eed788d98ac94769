"""On PYTHONPATH, this logs what each process imports, and stops what would leave the machine."""

import os
import sys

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


sys.meta_path.insert(0, _Imports)
sys.addaudithook(_watch)
