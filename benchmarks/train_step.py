"""A GRPO step of `train-rl`, beside TRL's and beside that of Tunix's own model and sampler.

Each trainer runs in a process of its own, in float32, on 2 prompts of 8 samples with a KL penalty.
TRL is not a dependency: `pip install --no-deps --target DIR trl`, and give `--trl DIR`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.common import MODELS, downloaded, mkl_at_full_speed, report
from benchmarks.trainers import LEARNING_RATE, PROMPTS, STEPS, TRAINERS, Run

_THINGS = "a river, a bicycle, a volcano, bread, a library, the moon, a violin, rain".split(", ")
_ASKS = "In a sentence or two, what is {}?", "Briefly, why do people care about {}?"
_FACTS = """On day {day} the {place} recorded {count} visitors, and its keeper wrote that the \
weather was {weather}."""


class Workload(NamedTuple):
    """A prompt has `facts` sentences of about 25 tokens, a question, and the chat template."""

    facts: int
    asks: tuple[str, ...]
    longest_answer: int


WORKLOADS = {
    "long-prompts": Workload(6, ("Write a long report on these days, and on {}.",), 32),
    "uneven-answers": Workload(0, _ASKS, 192),
    "long-answers": Workload(0, ("Write a long story, with many chapters, about {}.",), 176),
}


class Case(NamedTuple):
    model: str
    workload: str
    trainers: str
    steps: int = 2  # Timed, after one that is not.
    trl_micro_batches: int = 1
    learning_rate: float = LEARNING_RATE


CASES = [
    Case(MODELS[0], "long-prompts", "ours trl tunix"),
    Case(MODELS[0], "uneven-answers", "ours trl", steps=3),
    Case(MODELS[0], "long-answers", "ours trl"),
    # In one micro-batch, TRL would need about 23 GiB.
    Case(MODELS[1], "long-prompts", "ours trl", trl_micro_batches=2),
    # With no learning, both sample the same tokens. A step does the same work.
    Case(MODELS[0], "long-prompts", "ours ours-lora", steps=6, learning_rate=0),
    Case(MODELS[0], "uneven-answers", "ours ours-lora", steps=3, learning_rate=0),
]
_PHASES = {
    "rollout": "Rollout",
    "reference": "Reference",
    "forward_backward": "Forward and backward",
    "optimizer": "Optimizer",
    "sync": "Sync",
}


def prompts_of(workload: Workload, count: int, seed: int) -> list[str]:
    rng = np.random.default_rng(seed)

    def fact() -> str:
        place = rng.choice(["museum", "harbour", "garden", "castle"])
        weather = rng.choice(["cold and wet", "bright", "windy all day", "mild"])
        day, visitors = rng.integers(10, 400, 2)
        return _FACTS.format(day=day, place=place, count=visitors, weather=weather)

    def question() -> str:
        return str(rng.choice(workload.asks)).format(rng.choice(_THINGS))

    return [" ".join([*(fact() for _ in range(workload.facts)), question()]) for _ in range(count)]


def for_trl(trl: Path, folder: Path) -> dict[str, str]:
    return {"PYTHONPATH": str(trl), "LD_PRELOAD": mkl_at_full_speed(folder)}


def measure(trainer: str, run: Run, trl: Path | None) -> dict[str, Any]:
    """Returns the mean of the steps after the first, and the process's peak memory."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.trainers", trainer, json.dumps(run), folder]
        variables = for_trl(trl, Path(folder)) if trl and trainer == "trl" else {}
        process = subprocess.Popen(command, env=os.environ | variables, stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"{trainer} failed.")
        _, *steps = json.loads(Path(folder, STEPS).read_text())
    means = {name: statistics.mean(step[name] for step in steps) for name in steps[0]}
    return means | {"gib": usage.ru_maxrss / 2**20}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl", type=Path, help="the folder that TRL is installed in")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    parser.add_argument("--steps", type=int, help="to time, after one that is not")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if "trl" in args.trainers and not args.trl:
        parser.error("Give --trl, or leave trl out of --trainers.")
    rows = []
    for case in (c for c in CASES if c.model in args.models and c.workload in args.workloads):
        workload = WORKLOADS[case.workload]
        prompts = prompts_of(workload, PROMPTS * ((args.steps or case.steps) + 1), args.seed)
        folder = str(downloaded(case.model))
        run = Run(
            folder, prompts, workload.longest_answer, case.trl_micro_batches, case.learning_rate
        )
        names = [name for name in case.trainers.split() if name in args.trainers]
        if len(names) < min(len(args.trainers), 2):
            continue
        results = [measure(name, run, args.trl) for name in names]
        print(case, dict(zip(names, results, strict=True)), file=sys.stderr, flush=True)
        title = f"{case.model.split('-')[1]}, {case.workload}"
        rows += [[title, *_row(*each, results[0])] for each in zip(names, results, strict=True)]
    header = ["Workload", "Trainer", "Tokens", "Step, s", "Ratio", *_PHASES.values()]
    report([*header, "Peak GiB", "Ratio"], rows)


def _row(trainer: str, found: dict[str, float], first: dict[str, float]) -> list[str]:
    return [
        trainer,
        f"{found['prompt']:.0f} + {found['answer']:.0f}",
        f"{found['seconds']:.1f}",
        f"{found['seconds'] / first['seconds']:.2f}x",
        *(f"{found[phase]:.1f}" if phase in found else "" for phase in _PHASES),
        f"{found['gib']:.1f}",
        f"{found['gib'] / first['gib']:.2f}x",
    ]


if __name__ == "__main__":
    main()
