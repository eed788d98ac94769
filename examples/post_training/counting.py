"""One task for each stage of post-training: go on counting, and answer with the number alone.

    Go on: 535 537  ->  539

Each stage has larger strides than the last. Run this file to write their data to a folder:

    python examples/post_training/counting.py data
"""

import json
import sys
from pathlib import Path
from typing import Any


def correct(completions: list[str], answer: list[int]) -> list[float]:
    pairs = zip(completions, answer, strict=True)
    return [float(text.strip() == str(right)) for text, right in pairs]


def questions(longest: int) -> list[tuple[list[dict[str, str]], int, int]]:
    """Returns each question, with its answer and its stride."""
    strides = [stride for stride in range(-longest, longest + 1) if stride]
    return [
        ([{"role": "user", "content": f"Go on: {n - stride} {n}"}], n + stride, stride)
        for n in range(110, 990)
        for stride in strides
    ]


def reply(number: int) -> list[dict[str, str]]:
    return [{"role": "assistant", "content": str(number)}]


def datasets() -> dict[str, list[dict[str, Any]]]:
    return {
        "sft": [{"messages": asked + reply(right)} for asked, right, _ in questions(1)],
        "dpo": [
            {"prompt": asked, "chosen": reply(right), "rejected": reply(right - stride // 2)}
            for asked, right, stride in questions(2)
            if abs(stride) == 2
        ],
        "rl": [{"prompt": asked, "answer": right} for asked, right, _ in questions(3)],
    }


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir()
    for name, rows in datasets().items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
