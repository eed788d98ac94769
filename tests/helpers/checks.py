"""Runs checks that would change this process for good in a process of their own."""

import subprocess
import sys


def run_checks(module, names):
    """`names` are the module's functions, with spaces between them."""
    command = [sys.executable, "-m", module, *names.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-6000:]
