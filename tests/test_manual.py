"""The manual's links lead somewhere, and its snippets and commands run as printed."""

import ast
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import maxtext_vllm
from benchmarks import cpu
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.families import family_of_model_name
from tests.helpers import ROOT, servers

PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(language, pages=PAGES):
    text = "".join(PAGES[page] for page in pages)
    found = re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
    return [block.replace("\\\n", "") for block in found]


def commands(*start, pages=PAGES):
    # An indented line is the rest of a quoted argument.
    texts = (line for block in blocks("sh", pages) for line in re.split(r"\n(?! )", block))
    lines = (shlex.split(text, comments=True) for text in texts)
    found = [words for words in dict.fromkeys(map(tuple, lines)) if words[: len(start)] == start]
    assert found
    return found


CHECKOUT = Path(sys.executable).parent


def run(*command, cwd, programs=CHECKOUT):
    path = f"{programs}:{os.environ['PATH']}"
    variables = servers.watched_environment(cwd) | {"PATH": path}
    result = subprocess.run(
        command, cwd=cwd, env=variables, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, heading in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", PAGES[target].lower(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w-]", "", title.replace(" ", "-")) for title in titles]


def test_one_command_has_a_place_for_each_of_its_tables():
    page = PAGES[ROOT / "docs/performance.md"]
    assert re.findall(r"<!-- (\w+) -->", page) == ["machine", *cpu.BENCHMARKS]
    written = cpu.with_section(page, "lora", r"| \1 |")
    assert "<!-- lora -->\n| \\1 |\n<!-- /lora -->" in written
    assert written.partition("<!-- /lora -->")[2] == page.partition("<!-- /lora -->")[2]


def test_the_reference_has_every_public_name():
    assert all(f"`{name}" in PAGES[ROOT / "docs/api.md"] for name in maxtext_vllm.__all__)


def test_the_tables_of_presets_are_true():
    page = PAGES[ROOT / "docs/models.md"]
    _, running, refused = re.split(r"### Presets that .*", page)
    rows = re.findall(r"^\| (\w+) \| (`.*) \|", running, re.MULTILINE)
    families = {name: family for family, names in rows for name in re.findall("`(.*?)`", names)}
    assert families == {name: family_of_model_name(name).model_type for name in families}
    others = re.findall("`(.*?)`", refused)
    for name in others:
        with pytest.raises(ConfigError, match=name):
            family_of_model_name(name)
    assert f"has {len(families) + len(others)} current presets, and {len(families)} of" in page


def test_troubleshooting_quotes_real_messages():
    files = [
        p for top in ("maxtext_vllm", "adapters", "weights") for p in ROOT.glob(f"{top}/**/*.py")
    ]
    nodes = (node for path in files for node in ast.walk(ast.parse(path.read_text())))
    strings = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    quoted = re.findall(r"^\| `(.*?)` \|", PAGES[ROOT / "docs/troubleshooting.md"], re.MULTILINE)
    assert quoted and [message for message in quoted if message not in strings] == []


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """The programs of an environment that has our wheel, and shares only the dependencies."""
    root = tmp_path_factory.mktemp("wheel")
    shutil.copytree(ROOT / "maxtext_vllm", root / "source/maxtext_vllm")
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, root / "source")
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    run("python", "-c", build, cwd=root / "source")
    shutil.rmtree(root / "source")
    run("python", "-m", "venv", "venv", cwd=root)
    programs = root / "venv/bin"
    run(programs / "pip", "install", "--no-index", "--no-deps", *root.glob("*.whl"), cwd=root)
    (packages,) = root.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    script = "import sys\nfrom vllm.entrypoints.cli.main import main\n"
    (programs / "vllm").write_text(
        f"#!{programs}/python\n{script}if __name__ == '__main__':\n    sys.exit(main())\n"
    )
    (programs / "vllm").chmod(0o755)
    where = "import maxtext_vllm.weights as w; print(w.__file__)"
    assert run("python", "-c", where, cwd=root, programs=programs).startswith(str(packages))
    return programs


def run_snippet(code, folder, programs):
    (folder / "snippet.py").write_text(code)
    printed = run("python", "snippet.py", cwd=folder, programs=programs)
    assert printed.strip() or "print" not in code
    assert "Paris" in printed or "France" not in code


@pytest.mark.slow
@pytest.mark.parametrize("index", range(len(blocks("python"))))
def test_a_snippet_from_the_wheel(index, wheel, smollm, tmp_path):
    run_snippet(blocks("python")[index], tmp_path, wheel)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_readmes_snippets_in_the_checkout(smollm, tmp_path):
    for code in blocks("python", [ROOT / "README.md"]):
        run_snippet(code, tmp_path, CHECKOUT)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["decode_multi", "decode_with_tunix", "decode_with_vllm"])
def test_an_example(name, smollm, tmp_path):
    question = "prompt=The capital of France is"
    assert "Paris" in run("python", ROOT / f"examples/{name}.py", question, cwd=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "pages",
    [[ROOT / "README.md"], pytest.param(PAGES, marks=pytest.mark.exhaustive)],
    ids=["the README's servers", "every server"],
)
def test_the_commands_and_then_each_server_from_the_wheel(pages, wheel, smollm, tmp_path):
    for _, *command in commands("./run", "maxtext-vllm"):
        run(*command, cwd=tmp_path, programs=wheel)

    def answer(server, url, *request):
        url = url.replace("http://127.0.0.1:8000", server.url)
        return json.loads(run("curl", url, *request, cwd=tmp_path))["choices"][0]["message"][
            "content"
        ]

    (_, *question), (_, *constrained) = commands("curl")
    for _, _, _, model, *flags in commands("./run", "vllm", "serve", pages=pages):
        with servers.serving(model, tmp_path, *flags, vllm=wheel / "vllm") as server:
            assert "Paris" in answer(server, *question)
            assert json.loads(answer(server, *constrained))["n"] % 7 == 0


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_tutorial_in_small(smollm, tmp_path, monkeypatch):
    import torch
    import transformers

    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    lines = "".join(blocks("console", [ROOT / "docs/tutorial.md"])).splitlines()
    *steps, (_, _, model) = (shlex.split(line)[1:] for line in lines)
    small = dict.fromkeys(("train-sft", "train-dpo"), "steps=2 eval_steps=1")
    small |= dict.fromkeys(("train-rl", "evaluate"), "num_batches=2 eval_batch_size=2")
    for command in steps:
        run(*command, *small.get(command[1], "").split(), cwd=tmp_path)
    chat = [{"role": "user", "content": "Go on: 535 537"}]
    with servers.serving(model, tmp_path, "--enforce-eager") as server:
        _, answer = server.ask("v1/chat/completions", messages=chat, max_tokens=8, temperature=0)
    plain = transformers.pipeline(
        "text-generation", tmp_path / "counting-model", dtype=torch.float32
    )
    (result,) = plain(chat, max_new_tokens=8, do_sample=False)
    assert result["generated_text"][-1]["content"] == answer["choices"][0]["message"]["content"]
