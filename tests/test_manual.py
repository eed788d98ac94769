"""The manual's links lead somewhere, and its snippets and commands run as printed."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests import servers

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(language):
    found = re.findall(rf"```{language}\n(.*?)```", "".join(PAGES.values()), re.DOTALL)
    return [block.replace("\\\n", "") for block in found]


def commands(*start):
    lines = (shlex.split(line, comments=True) for b in blocks("sh") for line in b.splitlines())
    found = [words for words in lines if tuple(words[: len(start)]) == start]
    assert found
    return found


def run(*command, cwd):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    variables = servers.watched_environment(cwd) | {"PATH": path}
    result = subprocess.run(
        command, cwd=cwd, env=variables, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, heading in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", PAGES[target].lower(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w-]", "", title.replace(" ", "-")) for title in titles]


@pytest.mark.slow
@pytest.mark.parametrize("index", range(len(blocks("python"))))
def test_a_snippet(index, smollm, tmp_path):
    (tmp_path / "snippet.py").write_text(code := blocks("python")[index])
    printed = run("python", "snippet.py", cwd=tmp_path)
    assert printed.strip() or "print" not in code
    assert "Paris" in printed or "France" not in code


@pytest.mark.slow
@pytest.mark.parametrize("name", ["decode_multi", "decode_with_tunix", "decode_with_vllm"])
def test_an_example(name, smollm, tmp_path):
    question = "prompt=The capital of France is"
    assert "Paris" in run("python", ROOT / f"examples/{name}.py", question, cwd=tmp_path)


@pytest.mark.slow
def test_the_commands_and_then_each_server(smollm, tmp_path):
    for _, *command in commands("./run", "maxtext-vllm"):
        run(*command, cwd=tmp_path)
    ((_, url, *request),) = commands("curl")
    for _, _, _, model, *flags in commands("./run", "vllm", "serve"):
        with servers.serving(model, tmp_path, *flags) as server:
            answer = run(
                "curl", url.replace("http://127.0.0.1:8000", server.url), *request, cwd=tmp_path
            )
        assert "Paris" in json.loads(answer)["choices"][0]["message"]["content"]
