import pytest

from maxtext_vllm.adapters.cli.main import main
from maxtext_vllm.utils import versions
from tests.helpers import ROOT


def test_the_tested_versions_are_those_of_the_lock():
    lock = (ROOT / "requirements.lock").read_text().split()
    assert {f"{name}=={version}" for name, version in versions.TESTED.items()} <= set(lock)


def test_a_sound_installation(capsys):
    assert main(["doctor"]) == 0
    shown = capsys.readouterr().out
    assert all(part in shown for part in ("vllm-tpu", "x cpu", "maxtext-vllm's", "C++"))


@pytest.mark.parametrize(
    ("name", "value"),
    [("VLLM_PLUGINS", "other"), ("VLLM_TARGET_DEVICE", "cpu"), ("MAXTEXT_VLLM_CPU_KERNELS", "no")],
)
def test_a_variable_that_is_wrong_is_named(name, value, monkeypatch, capsys):
    monkeypatch.setenv(name, value)
    assert main(["doctor"]) == 1
    assert f"Wrong: {name}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("package", "message"),
    [("orbax_checkpoint", "9.9 is installed"), ("vllm", "pip uninstall vllm")],
)
def test_another_release_is_named(package, message, tmp_path, monkeypatch, capsys, log):
    (folder := tmp_path / f"{package}-9.9.dist-info").mkdir()
    (folder / "METADATA").write_text(f"Name: {package}\nVersion: 9.9\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["doctor"]) == 1
    assert message in capsys.readouterr().out
    versions.warn_if_untested.__wrapped__(*versions.TESTED)
    assert message in log.text
