"""A real `vllm serve` with default flags: start-up, latency, and a long prompt's memory."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

from benchmarks.common import MODELS, report, timed
from tests.helpers import servers

IMPORTS = "import vllm.entrypoints.cli.main, vllm.entrypoints.cli.serve"
COMPILED = "Finished XLA compilation"
LENGTHS = (1750, 3500, 7000)


@contextlib.contextmanager
def started(model: str, folder: Path) -> Iterator[tuple[servers.Server, float]]:
    """With the seconds from the command to the first token."""
    variables = {"MAXTEXT_VLLM_CACHE": str(folder), "JAX_LOG_COMPILES": "1"}
    variables["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")  # The tests' watch slows imports.
    start = time.perf_counter()
    with servers.serving(model, folder, environment=variables) as server:
        server.complete(prompt="Paris is", max_tokens=1)
        yield server, time.perf_counter() - start


def bench_serve(
    server: servers.Server, model: str, clients: int, given: int, new: int
) -> dict[str, float]:
    """Returns what `vllm bench serve` measures, with so many tokens in and out."""
    flags = f"--model m --tokenizer {model} --dataset-name random --random-input-len {given} "
    flags += f"--random-output-len {new} --num-prompts {max(8, 2 * clients)} --ignore-eos "
    flags += f"--seed {clients + given} --max-concurrency {clients} "
    flags += "--save-result --result-filename result.json"
    command = [servers.VLLM, "bench", "serve", "--base-url", server.url, *flags.split()]
    subprocess.run(command, cwd=server.folder, check=True, capture_output=True)
    result = json.loads((server.folder / "result.json").read_text())
    assert not result["failed"]
    return result


def latency(server: servers.Server, model: str, clients: int) -> str:
    result = bench_serve(server, model, clients, 128, 64)
    return f"{result['median_ttft_ms']:.0f}, {result['median_itl_ms']:.1f}"


def growth(server: servers.Server, length: int) -> float:
    """MiB by which the engine's peak memory passes what it held before a fresh prompt."""
    children = psutil.Process(server.process.pid).children()
    engine = max(children, key=lambda child: child.memory_info().rss)
    Path(f"/proc/{engine.pid}/clear_refs").write_text("5")
    before = engine.memory_info().rss / 2**20
    prompt = np.random.default_rng(length).integers(100, 30_000, length).tolist()
    server.complete(prompt=prompt, max_tokens=1)
    peak = Path(f"/proc/{engine.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    return int(peak) / 1024 - before


def figures(model: str, folder: Path, rounds: int) -> dict[str, str]:
    with started(model, folder) as (server, first):
        warm = server.log.count(COMPILED)
        assert warm, "compilations are not being logged"
        rows = {f"{n} tokens: peak memory, MiB": f"+{growth(server, n):.0f}" for n in LENGTHS}
        for clients in 1, 16:
            name = f"{clients} at once: to the first token, between tokens, ms"
            rows[name] = latency(server, model, clients)
        rows["Compiled after warm-up"] = str(server.log.count(COMPILED) - warm)
    imports, seconds = [], []
    for _ in range(rounds):
        imports.append(timed(lambda: subprocess.run([sys.executable, "-c", IMPORTS], check=True)))
        with started(model, folder) as (_, second):
            seconds.append(second)
    times = {"vLLM's imports": imports, "First start": [first], "Second start": seconds}
    return {f"{name}, s": f"{statistics.median(each):.1f}" for name, each in times.items()} | rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--rounds", type=int, default=3)
    args, columns = parser.parse_args(), []
    for model in args.models:
        with tempfile.TemporaryDirectory() as folder:
            columns.append(figures(model, Path(folder), args.rounds))
    rows = [[name, *(each[name] for each in columns)] for name in columns[0]]
    report(["", *(Path(model).name for model in args.models)], rows)


if __name__ == "__main__":
    main()
