"""`train-rl`'s example with a reward that sleeps for a step's time, with and without overlap."""

import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.common import report

EXAMPLE = Path(__file__).parents[1] / "examples/train_rl"
_TASK = runpy.run_path(str(EXAMPLE / "counting.py"))
_SLEEP = "SECONDS_OF_REWARD"


def slow(completions: list[str], answer: list[int]) -> list[float]:
    time.sleep(float(os.environ[_SLEEP]))
    return list(_TASK["correct"](completions, answer))


def train(folder: Path, seconds: float, *settings: str) -> list[dict[str, Any]]:
    run = Path(tempfile.mkdtemp(dir=folder))
    keys = f"""
        dataset_name={folder}/rows.jsonl base_output_directory={run} run_name= eval_interval=0
        reward_functions_path= reward_functions=benchmarks.overlap:slow enable_checkpointing=false
    """
    program = Path(sys.executable).with_name("maxtext-vllm"), "train-rl", EXAMPLE / "rl.yml"
    variables = os.environ | {_SLEEP: str(seconds)}
    subprocess.run(
        [*program, *keys.split(), *settings], env=variables, stdout=sys.stderr, check=True
    )
    return list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))


def seconds_a_step(lines: list[dict[str, Any]]) -> float:
    """Leaves out the first two steps, which compile, and the last, which samples nothing ahead."""
    return statistics.mean([line["seconds"] for line in lines if "seconds" in line][2:-1])


def main() -> None:
    short = "num_batches=7", "num_test_batches=0"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, _TASK["rows"]())))
        step = seconds_a_step(train(folder, 0, *short))
        in_turn = seconds_a_step(train(folder, step, *short))
        lines = train(folder, step, "rl.off_policy_steps=1")
    overlapped = seconds_a_step(lines)
    rewards = [f"{line['held_out_reward']:.3f}" for line in lines if "held_out_reward" in line]
    rates = (f"{60 / each:.1f}" for each in (in_turn, overlapped))
    header = "Reward, s", "Steps a minute", "With overlap", "Ratio", "Held-out reward with overlap"
    report(header, [[f"{step:.1f}", *rates, f"{in_turn / overlapped:.2f}x", " to ".join(rewards)]])


if __name__ == "__main__":
    main()
