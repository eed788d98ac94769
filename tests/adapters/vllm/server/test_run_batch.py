"""The real `vllm run-batch` answers each line as the server would."""

import json
import subprocess

import pytest

from tests.helpers import servers

TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
# A line's own fields, and a word of its error.
LINES = {
    "good": ({"structured_outputs": {"choice": ["w7"]}}, None),
    "an old field": ({"guided_choice": ["w7"]}, "structured_outputs"),
    "a misspelt field": ({"temprature": 0}, "temperature"),
    "a value of the wrong type": ({"temperature": "hot"}, "temperature"),
    "not finite": ({"top_p": float("nan")}, "finite"),
    "tools that the template ignores": ({"tools": [TOOL], "tool_choice": "none"}, "ignores tools"),
    "refused within the engine": (
        {"structured_outputs": {"choice": ["w7"]}, "allowed_token_ids": [9]},
        "allowed_token_ids",
    ),
}


@pytest.mark.slow
def test_each_line_is_answered_or_refused_alone(tiny_llama, tmp_path):
    base = {"model": str(tiny_llama), "messages": [{"role": "user", "content": "w9"}], "seed": 0}
    lines = [
        {"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": base | fields}
        for name, (fields, _) in LINES.items()
    ]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    flags = f"-i in -o out --model {tiny_llama} --max-model-len 32 --enforce-eager"
    environment = servers.watched_environment(tmp_path)
    subprocess.run(
        [servers.VLLM, "run-batch", *flags.split()], cwd=tmp_path, env=environment, check=True
    )
    answers = list(map(json.loads, (tmp_path / "out").read_text().splitlines()))
    assert [answer["custom_id"] for answer in answers] == list(LINES)
    for answer, (_, word) in zip(answers, LINES.values(), strict=True):
        if word:
            assert answer["response"]["status_code"] == 400, answer
            assert word in answer["error"]["error"]["message"], answer
        else:
            assert answer["response"]["body"]["choices"][0]["message"]["content"].strip() == "w7"
