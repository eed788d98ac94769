"""A GRPO step of `train-rl` with default flags, with each phase beside its floor."""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import trainers
from benchmarks.common import report
from benchmarks.gpu import models
from benchmarks.gpu.floor import Case, apart, floor, measure_hardware

TIMED_STEPS = 2  # After one that compiles.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    models.add_flags(parser)
    parser.add_argument("--prompts", type=int, default=8, help=f"of {trainers.SAMPLES} samples")
    parser.add_argument("--prompt-tokens", type=int, default=1024)
    parser.add_argument("--answer-tokens", type=int, default=256)
    parser.add_argument("--settings", nargs="+", default=[], help="for `train-rl`, as key=value")
    args = parser.parse_args()
    values, hardware = models.chosen(args), apart(measure_hardware)
    shape = (TIMED_STEPS + 1) * args.prompts, args.prompt_tokens
    ids = np.random.default_rng(0).integers(models.FIRST_WORD, values["vocab_size"], shape)
    prompts = [" ".join(f"w{n}" for n in each) for each in ids]
    settings = f"batch_size={args.prompts}", f"num_batches={TIMED_STEPS + 1}", *args.settings
    with tempfile.TemporaryDirectory() as folder:
        model = models.write_model(Path(folder, "model"), values)
        run = trainers.Run(model, prompts, args.answer_tokens)
        first, *steps = trainers.ours(run, Path(folder), "load_format=dummy", *settings)

    samples = args.prompts * trainers.SAMPLES
    context = args.prompt_tokens + args.answer_tokens // 2
    prefill = floor(values, Case("prefill", args.prompts, args.prompt_tokens), hardware)
    decode = floor(values, Case("decode", samples, context), hardware)
    scoring = floor(values, Case("scoring", samples * args.answer_tokens, context), hardware)
    floors = {
        "rollout": prefill + args.answer_tokens * decode,
        "reference": prefill + scoring,
        "forward_backward": 3 * (prefill + scoring),
    }
    floors["seconds"] = sum(floors.values())
    rows = []
    for phase in steps[0]:
        seconds, least = statistics.mean(step[phase] for step in steps), floors.get(phase)
        share = (f"{least:.2f}", f"{least / seconds:.0%}") if least else ("", "")
        rows.append(["step" if phase == "seconds" else phase, f"{seconds:.2f}", *share])
    title = f"{args.model}, whose first step took {first['seconds']:.0f} s. {hardware}"
    report(["Phase", "s", "Floor, s", "Share"], rows, title)


if __name__ == "__main__":
    main()
