"""An environment for `maxtext-vllm train-rl`: call a calculator, and then give its result.

    Question: What is 57 times 83?
    Tool: calc(57*83)
    Result: 4731
    Answer: 4731

The model writes the second line and the last. Run this file to write the data:

    python examples/agent/calculator.py products.jsonl
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

DEMONSTRATION = "Question: What is 12 plus 34?\nTool: calc(12+34)\nResult: 46\nAnswer: 46\n"


class Calculator:
    """The first turn goes to the tool. The second earns 1 if it is right."""

    def __init__(self, task: dict[str, Any]) -> None:
        self.answer = str(task["answer"])
        self.has_called = False

    def step(self, action: str) -> tuple[str | None, float, bool]:
        if self.has_called:
            return None, float(action.strip() == self.answer), True
        self.has_called = True
        result: int | str = "error"
        if call := re.fullmatch(r" calc\((\d+)([-+*])(\d+)\)\n", action):
            a, b = int(call[1]), int(call[3])
            result = {"+": a + b, "-": a - b, "*": a * b}[call[2]]
        return f"Result: {result}\nAnswer:", 0.0, False


def rows() -> list[dict[str, str | int]]:
    return [
        {"prompt": f"{DEMONSTRATION}Question: What is {a} {word} {b}?\nTool:", "answer": answer}
        for a in range(50, 100)
        for b in range(11, 50)
        for word, answer in (("times", a * b), ("minus", a - b))
    ]


if __name__ == "__main__":
    with Path(sys.argv[1]).open("x") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows())
