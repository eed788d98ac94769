"""Steps of `train-sft` and `train-dpo` beside TRL's, on the same batches of uneven lengths.

Each trainer runs in a process of its own. TRL runs with its defaults, and again in float32 with no
gradient checkpointing, whose losses ours must equal.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from benchmarks.common import MODEL, downloaded, report
from benchmarks.train_step import for_trl

BATCH = 8
LEARNING_RATES = {"sft": 2e-5, "dpo": 1e-6}  # TRL's.
MOST_GAP = 1e-4
_STEPS = "steps.json"

type Steps = list[tuple[float, float]]
"""Each step's seconds and loss."""


def rows_of(method: str, count: int, seed: int) -> list[dict[str, Any]]:
    """Returns chats whose lengths are log-normal, as those of real ones about are."""
    rng = np.random.default_rng(seed)
    words = [word for name in sorted(topics) for word in topics[name].split() if word.isalpha()]

    def message(role: str, median: int) -> list[dict[str, str]]:
        start, length = rng.integers(len(words) - 999), 1 + int(median * rng.lognormal(0, 0.8))
        return [{"role": role, "content": " ".join(words[start : start + min(length, 300)])}]

    replies = ["completion"] if method == "sft" else ["chosen", "rejected"]
    return [
        {"prompt": message("user", 20)} | {name: message("assistant", 35) for name in replies}
        for _ in range(count)
    ]


def ours(method: str, model: str, data: Path, folder: Path) -> Steps:
    from maxtext_vllm.adapters.cli.main import main

    settings = f"""
        hf_model_name={model} dataset_name={data} base_output_directory={folder} run_name=run
        batch_size={BATCH} enable_data_shuffling=false eval_steps=0 enable_checkpointing=false
        learning_rate={LEARNING_RATES[method]} warmup_steps_fraction=0 adam_b2=0.999
        learning_rate_final_fraction=1 adam_weight_decay=0 gradient_clipping_threshold=1
    """
    if main([f"train-{method}", *settings.split()]):
        raise SystemExit(1)
    lines = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    return [(line["seconds"], line["loss"]) for line in lines]


def trl(method: str, model: str, data: Path, folder: Path, **options: Any) -> Steps:
    import datasets
    import transformers
    import trl

    ends, losses = [], []

    class Watch(transformers.TrainerCallback):
        def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
            ends.append(time.monotonic())

        on_step_end = on_train_begin

    kind = method.upper()
    config = getattr(trl, f"{kind}Config")(
        output_dir=str(folder),
        use_cpu=True,
        per_device_train_batch_size=BATCH,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        lr_scheduler_type="constant",
        save_strategy="no",
        report_to="none",
        **options,
    )
    rows = datasets.Dataset.from_list(list(map(json.loads, data.read_text().splitlines())))
    trainer = getattr(trl, f"{kind}Trainer")(model, args=config, train_dataset=rows)
    trainer.add_callback(Watch())
    step = trainer.training_step
    trainer.training_step = lambda *given: losses.append(step(*given)) or losses[-1]
    trainer.train()
    return list(zip(np.diff(ends).tolist(), map(float, losses), strict=True))


_FLOAT32 = {
    "bf16": False,
    "gradient_checkpointing": False,
    "model_init_kwargs": {"dtype": "float32"},
}
TRAINERS = {
    "ours": ours,
    "TRL's defaults": trl,
    "TRL in float32": lambda *given: trl(*given, **_FLOAT32),
}


def measure(name: str, method: str, data: Path, trl_folder: Path) -> Steps:
    with tempfile.TemporaryDirectory() as folder:
        code = f"from benchmarks.supervised import run; run{name, method, str(data), folder}"
        variables = {} if name == "ours" else for_trl(trl_folder, Path(folder))
        command = [sys.executable, "-c", code]
        subprocess.run(command, env=os.environ | variables, stdout=sys.stderr, check=True)
        return list(json.loads(Path(folder, _STEPS).read_text()))


def run(name: str, method: str, data: str, folder: str) -> None:
    steps = TRAINERS[name](method, str(downloaded(MODEL)), Path(data), Path(folder))
    Path(folder, _STEPS).write_text(json.dumps(steps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl", type=Path, required=True, help="as for `train_step`")
    parser.add_argument("--methods", nargs="+", choices=LEARNING_RATES, default=LEARNING_RATES)
    parser.add_argument("--steps", type=int, default=3, help="to time, after one that is not")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rows, gaps = [], []
    for method in args.methods:
        with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as data:
            chats = rows_of(method, BATCH * (args.steps + 1), args.seed)
            print(*map(json.dumps, chats), sep="\n", file=data, flush=True)
            found = {name: measure(name, method, Path(data.name), args.trl) for name in TRAINERS}
        own, *theirs = (statistics.mean(step[0] for step in each[1:]) for each in found.values())
        gaps.append(np.abs(np.subtract(found["ours"], found["TRL in float32"]))[:, 1].max())
        peers = (f"{seconds:.1f}, {seconds / own:.2f}x" for seconds in theirs)
        rows.append([method.upper(), f"{own:.1f}", *peers, f"{gaps[-1]:.1e}"])
    report(["Seconds a step", "Ours", *list(TRAINERS)[1:], "Largest gap in the loss"], rows)
    if max(gaps) > MOST_GAP:
        raise SystemExit(f"The losses differ from TRL's by more than {MOST_GAP}.")


if __name__ == "__main__":
    main()
