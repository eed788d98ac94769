"""How other packages are patched."""

import importlib.util
import re
import sys
import types

import pytest

from maxtext_vllm.compat.on_import import when_imported
from maxtext_vllm.compat.patch import copy_with, patch, patched
from tests.helpers import ROOT


def test_a_target_that_was_renamed_is_an_error():
    with pytest.raises(AttributeError, match="old_name"):
        patch(pytest, "old_name")


def test_methods_and_class_methods_are_called_as_before():
    class Theirs:
        def method(self, x):
            return self, x

        @classmethod
        def make(cls, x):
            return cls, x

    @patch(Theirs, "method")
    @patch(Theirs, "make")
    def marked(original, *args):
        return "patched", *original(*args)

    theirs = Theirs()
    assert theirs.method(1) == ("patched", theirs, 1)
    assert theirs.make(1) == Theirs.make(1) == ("patched", Theirs, 1)


def test_a_module_is_changed_whichever_finder_has_it(tmp_path, monkeypatch):
    (tmp_path / "source.py").write_text("changes = []")

    class Editable:
        def find_spec(self, name, path, target=None):
            if name == "elsewhere":
                return importlib.util.spec_from_file_location(name, tmp_path / "source.py")
            return None

    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, Editable()])
    for mark in "ab":
        when_imported("elsewhere", lambda module, mark=mark: module.changes.append(mark))
    assert importlib.import_module("elsewhere").changes == ["a", "b"]
    del sys.modules["elsewhere"]


def test_a_copy_and_a_passing_change_need_the_attribute_too():
    owner = types.SimpleNamespace(size=1)
    assert (copy_with(owner, size=2).size, owner.size) == (2, 1)
    with patched(owner, "size", 3):
        assert owner.size == 3
    assert owner.size == 1
    with pytest.raises(AttributeError, match="length"):
        copy_with(owner, length=2)
    with pytest.raises(AttributeError, match="length"), patched(owner, "length", 2):
        pass


def test_the_manual_lists_each_attribute_of_vllms_that_is_replaced():
    folders = "maxtext_vllm/compat/vllm", "maxtext_vllm/compat/tpu_inference", "adapters/vllm"
    files = [file for folder in folders for file in (ROOT / folder).rglob("*.py")]
    call = r'(?<![\w.])(?:patch|patched|replace)\((?:\w+\.)*(\w+), "(\w+)"'
    found = {".".join(each) for file in files for each in re.findall(call, file.read_text())}
    table = (ROOT / "docs/contributing.md").read_text().partition("| For | Replaced |")[2]
    assert found == set(re.findall("`(.*?)`", table.partition("\n\n")[0]))
