"""What a kill, a full disk or a damaged cache leaves behind."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from maxtext_vllm import load_model
from maxtext_vllm.adapters.cli.main import main
from maxtext_vllm.backends.cpu import library
from maxtext_vllm.errors import ConfigError, WeightsError
from maxtext_vllm.utils import host
from tests.helpers.models import Fixture

LLAMA = Fixture("llama3.1").hf

_CONVERT = """
import os, resource, sys
from maxtext_vllm.adapters.cli.main import main
{fault}
sys.exit(main(["convert", *sys.argv[1:]]))
"""
# Past this limit a write fails, as on a full disk.
_FULL = "resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))"
_SIGNAL = """
def interrupt(event, arguments):
    if event == "os.rename" and str(arguments[0]).endswith({source!r}):
        os.kill(os.getpid(), {number})
sys.addaudithook(interrupt)
"""


def convert_over_notes(out, to, fault):
    out.mkdir()
    (out / "notes").write_text("mine")
    command = [
        sys.executable,
        "-c",
        _CONVERT.format(fault=fault),
        LLAMA,
        out,
        "--force",
        "--to",
        to,
    ]
    return subprocess.run(command, capture_output=True, text=True)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("to", ["maxtext", "huggingface"])
def test_a_full_disk_is_named_and_changes_nothing(tmp_path, to):
    result = convert_over_notes(tmp_path / "out", to, _FULL)
    assert result.returncode == 2 and "Is the disk full?" in result.stderr, result.stderr
    assert (names(tmp_path), names(tmp_path / "out")) == (["out"], ["notes"])


def test_sigterm_as_the_folders_change_places_keeps_the_old_one(tmp_path):
    fault = _SIGNAL.format(source="/new", number=int(signal.SIGTERM))
    assert convert_over_notes(tmp_path / "out", "huggingface", fault).returncode == 143
    assert (names(tmp_path), names(tmp_path / "out")) == (["out"], ["notes"])


@pytest.mark.parametrize(("to", "source"), [("maxtext", "-tmp"), ("huggingface", ".part")])
def test_what_a_kill_leaves_does_not_load_and_is_swept_away(tmp_path, to, source):
    fault = _SIGNAL.format(source=source, number=int(signal.SIGKILL))
    assert convert_over_notes(tmp_path / "out", to, fault).returncode == -signal.SIGKILL
    assert names(tmp_path / "out") == ["notes"]
    (half,) = tmp_path.glob(".out.partial-*/new")
    assert names(half)
    for source, checkpoint in (half, None), (LLAMA, half):
        with pytest.raises((ConfigError, WeightsError)):
            load_model(source, load_parameters_path=checkpoint)
    assert main(["convert", str(LLAMA), str(tmp_path / "out"), "--force"]) == 0
    assert names(tmp_path) == ["out"]


_COMPUTE = """
import jax, numpy as np
from maxtext_vllm.backends.cpu import library, matmul
from maxtext_vllm.runtime.compilation.compile_cache import enable_compile_cache
enable_compile_cache()
assert library.available()
product = jax.jit(lambda x: matmul.matmul(x, [matmul.pack(x[None])], np.array([3]))[0])
print(product(np.ones((3, 3), np.float32)).tolist())
"""


@pytest.mark.slow
def test_damaged_programs_and_kernels_are_rebuilt(tmp_path, monkeypatch):
    def compute():
        result = subprocess.run([sys.executable, "-c", _COMPUTE], capture_output=True, text=True)
        assert result.stdout.strip() == str([[3.0] * 3] * 3), result.stderr
        return result.stderr

    assert library.available()
    built = max(host.cache_dir().glob("*.so"), key=os.path.getmtime)
    monkeypatch.setenv("MAXTEXT_VLLM_CACHE", str(tmp_path))
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    (host.cache_dir() / built.name).write_bytes(built.read_bytes())  # Saves one build.
    compute()
    sizes = {path: path.stat().st_size for path in Path(tmp_path).rglob("*") if path.is_file()}
    for path, size in sizes.items():
        os.truncate(path, size // 2)
    assert "is damaged" in compute()
    assert "is damaged" not in compute()
