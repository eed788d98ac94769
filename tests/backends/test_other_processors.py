"""The kernels as other processors run them, against this one's, which the other tests check."""

import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from maxtext_vllm.backends.cpu import library
from tests.helpers.models import assert_close

ARM_COMPILER = "aarch64-linux-gnu-g++"
EMULATOR = "qemu-aarch64"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.exhaustive,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the reference is an x86-64's"),
]


def results(folder, *compiler, emulator=(), threads=2):
    program = folder / "kernels"
    flags = "-std=c++17", "-O2", "-ffp-contract=fast", "-pthread", f"-I{library._SOURCES}"
    source = Path(__file__).with_name("every_kernel.cc")
    subprocess.run([*compiler, *flags, source, "-o", program], check=True)
    output = subprocess.check_output([*emulator, program, str(threads)])
    values = np.frombuffer(output, np.float32)
    assert np.isfinite(values).all() and np.count_nonzero(values) > 0.9 * values.size
    return values


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    return results(tmp_path_factory.mktemp("native"), "c++", "-march=native")


@pytest.mark.parametrize(
    "flags",
    [
        "-march=native -mno-amx-bf16",
        "-march=native -mno-amx-bf16 -mno-avx512vnni -mno-avxvnni",
        "-march=native -mno-amx-bf16 -mno-avx512f",
        "-march=x86-64-v3",
        "-march=x86-64",
    ],
)
def test_with_fewer_instructions(flags, native, tmp_path):
    assert_close(results(tmp_path, "c++", *flags.split()), native, 1e-5)


def test_no_kernel_leaves_its_arrays(native, tmp_path, monkeypatch):
    monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0")  # The pool of threads is never freed.
    assert_close(results(tmp_path, "c++", "-march=native", "-fsanitize=address"), native, 1e-5)


@pytest.mark.parametrize("threads", [1, 5, 32])
def test_any_number_of_threads_gives_the_same_bits(threads, native, tmp_path):
    values = results(tmp_path, "c++", "-march=native", threads=threads)
    np.testing.assert_array_equal(values, native)


@pytest.mark.skipif(
    not (shutil.which(ARM_COMPILER) and shutil.which(EMULATOR)),
    reason="needs Debian's g++-aarch64-linux-gnu and qemu-user",
)
def test_neon_under_emulation(native, tmp_path):
    assert_close(results(tmp_path, ARM_COMPILER, "-static", emulator=[EMULATOR]), native, 1e-5)
