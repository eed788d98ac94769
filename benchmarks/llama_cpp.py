"""llama.cpp as a peer, through its `llama-batched-bench`. That leaves out sampling."""

import itertools
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.common import downloaded
from benchmarks.workloads import NEW_TOKENS, Workload
from maxtext_vllm.utils import host


def gguf(source: Path, model: str, precision: str) -> Path:
    """By llama.cpp's own tools, once."""
    path = source / "build" / f"{Path(model).name}-{precision}.gguf"
    if not path.exists() and precision == "q4_0":
        command = [source / "build/bin/llama-quantize", gguf(source, model, "f16"), path, "Q4_0"]
        subprocess.run(command, check=True, capture_output=True)
    elif not path.exists():
        folder = downloaded(model)
        command = [sys.executable, source / "convert_hf_to_gguf.py", folder, "--outfile", path]
        subprocess.run([*command, "--outtype", precision], check=True, capture_output=True)
    return path


def rate(
    source: Path, weights: Path, workload: Workload, flags: list[str], *, decode_only: bool = False
) -> float:
    sequences = workload.prompts * workload.samples
    sizes = {"-npp": workload.length, "-ntg": NEW_TOKENS - 1, "-npl": sequences}
    sizes |= {"-t": host.cpu_threads(), "-c": sequences * (workload.length + 256)}
    command = [source / "build/bin/llama-batched-bench", "-m", weights, "--output-format", "jsonl"]
    command += [str(part) for pair in sizes.items() for part in pair]
    command += ["-pps"] * (workload.samples > 1)
    output = subprocess.run([*command, *flags], check=True, capture_output=True, text=True).stdout
    (line,) = (line for line in output.splitlines() if line.startswith("{"))
    result = json.loads(line)
    return float(result["speed_tg"] if decode_only else sequences * NEW_TOKENS / result["t"])


def at_its_best(source: Path, model: str, precision: str) -> Callable[[Workload], float]:
    """The first call for a workload tries each setting, and later ones use the fastest."""
    weights, best = gguf(source, model, precision), {}

    def measure(workload: Workload) -> float:
        if workload in best:
            return rate(source, weights, workload, best[workload])
        caches = [[], ["-kvu"]] if workload.samples > 1 else [[]]
        settings = [["-fa", on, *kv] for on, kv in itertools.product(("on", "off"), caches)]
        fastest, best[workload] = max((rate(source, weights, workload, s), s) for s in settings)
        print(f"llama.cpp {precision}, {workload}: {' '.join(best[workload])}", file=sys.stderr)
        return fastest

    return measure
