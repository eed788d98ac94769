"""What a run shows: a line for each step, a plot, and how to serve the result."""

import io
import shlex
import sys
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from tqdm import tqdm

from maxtext_vllm.adapters.tunix.train.folder import RunFolder
from maxtext_vllm.adapters.tunix.train.settings.common import Settings

# How each figure of a line is shown, if it is.
_FIGURES = {
    "reward": "reward {:.3f}",
    "best": "{:.3f} for each prompt's best pass",
    "groups_with_signal": "{:.0%} of groups with unequal rewards",
    "loss": "loss {:.4f}",
    "divergence": "divergence {:.4f}",
    "accuracy": "chosen reply preferred in {:.0%}",
    "tokens": "{:,} tokens",
    "seconds": "{:.1f} s",
}


def say(text: str) -> None:
    tqdm.write(text, file=sys.stderr)  # On a terminal, above Tunix's progress bar.


def show(line: dict[str, Any], steps: int) -> None:
    values = {name.removeprefix("held_out_"): value for name, value in line.items()}
    parts = [form.format(values[name]) for name, form in _FIGURES.items() if name in values]
    if len(rewards := values.get("rewards", ())) > 1:
        each = (f"{name} {value:.3f}" for name, value in rewards.items() if value is not None)
        parts[0] += f" ({', '.join(each)})"
    text = ", ".join(parts)
    text = text + _phases(line["seconds_in"]) if "seconds" in line else f"held-out {text}"
    say(f"Step {line['step']}/{steps}: {text}")


def _phases(seconds: dict[str, float]) -> str:
    names = {"old_policy": "old policy", "forward_backward": "forward and backward"}
    parts = [f"{names.get(k, k)} {value:.1f}" for k, value in seconds.items() if k != "compiling"]
    compiling = f"; {seconds['compiling']:.1f} of it compiling" if seconds["compiling"] else ""
    return f" ({', '.join(parts)}{compiling})"


def plot(folder: RunFolder, measure: str) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    series = (
        (folder.steps(), measure, ".-", "Training batch"),
        (folder.evaluations(), f"held_out_{measure}", "o--", "Held out"),
    )
    for lines, name, style, label in series:
        if lines:
            steps = [line["step"] for line in lines]
            axes.plot(steps, [line[name] for line in lines], style, label=label, linewidth=1)
    axes.set(xlabel="Step", ylabel=f"Mean {measure}")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=100)
    folder.write(f"{measure}.png", image.getvalue())


def summary(folder: RunFolder, settings: Settings, steps: int, *remarks: str) -> str:
    measure = settings.MEASURE
    lines = [f"Trained for {steps} steps. The {measure} is plotted in {folder.path}/{measure}.png."]
    if evaluations := folder.evaluations():
        first, last = (_held_out(line, measure) for line in (evaluations[0], evaluations[-1]))
        when = f"at step {step}" if (step := evaluations[0]["step"]) else "before"
        lines += [
            f"Held-out {name}: {first[name]:.3f} {when}, {last[name]:.3f} after"
            for name in first
            if name in last
        ]
    lines += remarks
    if settings.enable_lora:
        lines.append(f"The LoRA has rank {settings.lora_rank} and alpha {settings.lora_alpha:g}.")
    if settings.enable_checkpointing and folder.is_local:
        lines.append(f"Serve it with:\n  {shlex.join(['vllm', 'serve', str(folder.path)])}")
    return "\n".join(lines)


def _held_out(line: dict[str, Any], measure: str) -> dict[str, float]:
    parts = line.get("held_out_rewards", {})
    figures = {name: line.get(f"held_out_{name}") for name in (measure, "accuracy")}
    return {k: v for k, v in (figures | (parts if len(parts) > 1 else {})).items() if v is not None}
