"""The one function through which other packages are patched."""

import pytest

from maxtext_vllm.compat.patch import patch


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
