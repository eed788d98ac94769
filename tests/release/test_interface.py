"""Programs written for the release keep working."""

import argparse
import functools
import importlib
import json
import subprocess
import sys

import pytest

from tests.release import interface

RELEASE = json.loads(interface.RECORD.read_text())


@functools.cache
def current():
    return interface.describe()


@pytest.mark.parametrize("part", ["names", "commands", "settings", "environment"])
def test_the_releases_interface_still_holds(part):
    assert RELEASE[part]
    assert interface.breaks(RELEASE[part], current()[part]) == []


def test_the_errors_and_decode_multi_are_exported_without_importing_jax():
    program = """
import sys
from maxtext_vllm import ConfigError, OutOfPagesError, WeightsError, errors
assert not {"jax", "torch", "vllm"} & sys.modules.keys()
assert (ConfigError, WeightsError) == (errors.ConfigError, errors.WeightsError)
from maxtext_vllm import decode_multi
from maxtext_vllm.adapters.jetstream import decode, pages
assert (decode_multi, OutOfPagesError) == (decode.decode_multi, pages.OutOfPagesError)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


MODULE = """
class Failure(ValueError):
    pass

class Engine:
    def __init__(self):
        self.slots = 4

    def run(self, tokens, length=1, *, seed=0):
        pass
"""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seed=0", "seed=0, top_k=None", None),
        ("*, seed", "seed", None),
        ("tokens,", "tokens=(),", None),
        ("self.slots = 4", "self.slots = self.pages = 4", None),
        ("    self.slots = 4", "    pass\n    @property\n    def slots(self): pass", None),
        ("class Engine", "class Runner", "lost pinned.Engine"),
        ("def run", "def step", "lost pinned.Engine.run"),
        ("self.slots", "self._slots", "lost pinned.Engine.slots"),
        ("ValueError", "RuntimeError", "bases lost ValueError"),
        ("tokens", "ids", "parameters lost tokens"),
        ("length=1", "length=2", "length default was 1, and is 2"),
        ("length=1", "length", "now requires length"),
        ("length=1", "top_k=0, length=1", "length position was 2, and is 3"),
        ("length=1, *", "*, length=1", "length lost position"),
        ("tokens,", "tokens, /,", "tokens lost keyword"),
        ("seed=0", "seed=0, mesh", "now requires mesh"),
    ],
)
def test_a_changed_module_is_told_from_a_broken_one(old, new, message, tmp_path, monkeypatch):
    def described(folder, source):
        folder.mkdir()
        (folder / "pinned.py").write_text(source)
        monkeypatch.syspath_prepend(folder)
        try:
            return interface.describe_module(importlib.import_module("pinned"))
        finally:
            del sys.modules["pinned"]

    assert old in MODULE
    before = described(tmp_path / "before", MODULE)
    after = described(tmp_path / "after", MODULE.replace(old, new))
    found = interface.breaks(before, after)
    assert any(message in line for line in found) if message else not found, found


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"--to": {"choices": "abc"}, "--new": {}}, None),
        ({"--into": {"choices": "ab"}}, "lost --to"),
        ({"--to": {"choices": "a"}}, "choices lost b"),
        ({"--to": {"choices": "ab", "default": "a"}}, "default was None, and is 'a'"),
        ({"--to": {"choices": "ab"}, "--new": {"required": True}}, "now requires --new"),
        ({"--to": {"choices": "ab"}, "out": {}}, "now requires argument 0"),
    ],
)
def test_a_changed_command_is_told_from_a_broken_one(flags, message):
    def described(flags):
        parser = argparse.ArgumentParser()
        command = parser.add_subparsers().add_parser("convert")
        for name, options in flags.items():
            command.add_argument(name, **options)
        return interface.describe_commands(parser)

    found = interface.breaks(described({"--to": {"choices": "ab"}}), described(flags))
    assert any(message in line for line in found) if message else not found, found
