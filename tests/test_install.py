"""Each kind of package, by each installer, into an empty environment outside the checkout.

These download some 10 GB, and install the last commit.
"""

import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT, models, servers

UV = shutil.which("uv") or ROOT / ".tools/uv/bin/uv"

pytestmark = pytest.mark.install


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    run("git", "clone", ROOT, "clone", cwd=folder)
    run(UV, "build", "--python", sys.executable, "--out-dir", folder, cwd=folder / "clone")
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{(folder / 'clone').as_uri()}"}


@pytest.fixture(scope="module", params=["uv", "pip"])
def environment(request, tmp_path_factory):
    """pip takes minutes to unpack the dependencies, so its later installs keep them."""
    folder = tmp_path_factory.mktemp(request.param)
    run(sys.executable, "-m", "venv", folder, cwd=folder)
    yield request.param, folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_install_then_serve(packages, environment, kind, tiny_llama, tmp_path):
    installer, folder = environment
    pip = folder / "bin/python", "-m", "pip"
    if installer == "uv":
        run(sys.executable, "-m", "venv", "--clear", folder, cwd=tmp_path)
        run(UV, "pip", "install", "--python", pip[0], packages[kind], cwd=tmp_path)
    else:
        run(*pip, "uninstall", "--yes", "maxtext-vllm", cwd=tmp_path)
        run(*pip, "install", "--no-compile", packages[kind], cwd=tmp_path)
    assert "No broken requirements" in run(*pip, "check", cwd=tmp_path)
    assert "C++, built for" in run(folder / "bin/maxtext-vllm", "doctor", cwd=tmp_path)
    with servers.serving(
        tiny_llama, tmp_path, "--enforce-eager", vllm=folder / "bin/vllm"
    ) as server:
        text = server.complete(prompt="w7 w8", max_tokens=8, ignore_eos=True)["text"]
        assert "the CPU kernel" in server.log and "outside" not in server.watched
    models.assert_greedy(tiny_llama, [1, 7, 8], [int(word[1:]) for word in text.split()])
    assert len(text.split()) == 8
