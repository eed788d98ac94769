"""A task for `maxtext-vllm train-rl`: go on counting, up or down, by 1, 2 or 3.

    Count 535 537 -> 539        Count 881 878 -> 875

The answer is never in the prompt, and hardly any two are the same. So a number in the right form
earns nothing unless it is the right number. Run this file to write the data:

    python examples/train_rl/counting.py counting.jsonl
"""

import json
import re
import sys
from pathlib import Path

STRIDES = (-3, -2, -1, 1, 2, 3)


def correct(completions: list[str], answer: list[int]) -> list[float]:
    """1 if the completion starts with the right number."""
    pairs = zip(completions, answer, strict=True)
    return [float(re.match(r"\d*", text)[0] == str(right)) for text, right in pairs]


def rows() -> list[dict[str, str | int]]:
    return [
        {"prompt": f"Count {number - stride} {number} ", "answer": number + stride}
        for number in range(103, 997)
        for stride in STRIDES
    ]


if __name__ == "__main__":
    with Path(sys.argv[1]).open("x") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows())
