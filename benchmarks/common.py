"""Timing and reporting."""

import os
import platform
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = [MODEL, "HuggingFaceTB/SmolLM2-360M-Instruct"]
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TABLES = "BENCHMARK_TABLES"
_FILES = """
    config.json generation_config.json merges.txt model.safetensors special_tokens_map.json
    tokenizer.json tokenizer_config.json vocab.json
""".split()
_PROCESSOR_FILES = "chat_template.json preprocessor_config.json processor_config.json".split()


def downloaded(model: str) -> Path:
    """The folder of a model above. Its files are named, since some mirrors do not list them."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    names = _FILES + _PROCESSOR_FILES * (model == VISION_MODEL)
    paths = [try_to_load_from_cache(model, name) or hf_hub_download(model, name) for name in names]
    return Path(paths[0]).parent


def mkl_at_full_speed(folder: Path) -> str:
    """Builds a library to load before torch, whose MKL takes twice as long on AMD's processors."""
    library = str(folder / "mkl.so")
    source = "".join(f"int mkl_serv_{name}_cpu_true() {{ return 1; }}" for name in ("intel", "get"))
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    return library


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def timed_less_compiling(work: Callable[[], object]) -> float:
    """For a peer that compiles each new shape, and is too slow to run twice."""
    import jax.monitoring

    spans: list[tuple[float, float]] = []

    def note(event: str, start: float, end: float, **_: object) -> None:
        if event.startswith("/jax/core/compile/"):
            spans.append((start, end))

    jax.monitoring.register_event_time_span_listener(note)
    seconds, counted = timed(work), 0.0
    jax.monitoring.unregister_event_time_span_listener(note)
    for start, end in sorted(spans):  # They nest.
        seconds -= max(0, end - max(start, counted))
        counted = max(counted, end)
    return seconds


def in_turn(cases: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Alternates the cases, so that a noisy neighbour slows them all alike."""
    results: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(rounds):
        for name, measure in cases.items():
            results[name].append(measure())
    return results


def median_times(cases: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Seconds, after one call of each that is not counted."""
    results = in_turn(
        {name: lambda work=work: timed(work) for name, work in cases.items()}, rounds + 1
    )
    return {name: statistics.median(times[1:]) for name, times in results.items()}


def spread(values: Sequence[float]) -> str:
    span = f" ({min(values):.1f}-{max(values):.1f})" if len(values) > 1 else ""
    return f"{statistics.median(values):.1f}{span}"


def machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    fields = {key.strip(): value for key, _, value in (line.partition(": ") for line in lines)}
    name = fields.get("model name", platform.processor())
    family = f" (family {fields['cpu family']})" if "cpu family" in fields else ""
    return f"{name}{family}, {os.cpu_count()} logical cores"


def report(header: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    """Prints a Markdown table. `benchmarks.cpu` collects them in the file that `TABLES` names."""
    lines = [header, ["---"] * len(header), *rows]
    table = "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)
    text = f"{title}:\n\n{table}" if title else table
    print(f"\n{machine()}\n\n{text}", flush=True)
    if path := os.environ.get(TABLES):
        with open(path, "a") as tables:
            tables.write(f"{text}\n")
