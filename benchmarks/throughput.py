"""Output tokens a second, prefill included. Each ratio is the first engine's over another's."""

import argparse
import functools
import itertools
import json
import multiprocessing
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import llama_cpp, workloads
from benchmarks.chart import Rates, draw
from benchmarks.common import MODELS, machine, report, spread, timed, timed_less_compiling
from benchmarks.limits import Hardware, best_rate, measure_hardware
from maxtext_vllm.families import read_config
from maxtext_vllm.weights.hub import ModelFiles

ENGINES = {
    "vllm": workloads.through_vllm,
    "llama.cpp-f16": functools.partial(llama_cpp.at_its_best, precision="f16"),
    "vllm-w8a8": functools.partial(
        workloads.through_vllm, quantization="int8", quantize_activations=True
    ),
    "vllm-int8": functools.partial(workloads.through_vllm, quantization="int8"),
    "llama.cpp-q8_0": functools.partial(llama_cpp.at_its_best, precision="q8_0"),
    "maxengine": workloads.through_maxengine,
    "transformers": workloads.through_transformers,
    "tunix": workloads.through_tunix,
}
TITLES = {
    "vllm": "Ours",
    "vllm-w8a8": "Ours",
    "vllm-int8": "Ours, with exact activations",
    "llama.cpp-f16": "llama.cpp f16",
    "llama.cpp-q8_0": "llama.cpp q8_0",
    "maxengine": "Our MaxEngine",
    "tunix": "Tunix's sampler",
}
EIGHT_BIT = ("vllm-w8a8", "vllm-int8", "llama.cpp-q8_0")
SLOW = ("transformers", "tunix")
TURNS = {"single": 4}  # In a round. It takes a second or two, and so is the noisiest.


def started(name: str, model: str, source: Path) -> Callable[[workloads.Workload], float]:
    if name.startswith("llama.cpp"):
        return ENGINES[name](source, model)
    clock = timed_less_compiling if name == "tunix" else timed
    measure = functools.partial(workloads.rate, ENGINES[name](model), clock=clock)
    measure(workloads.WARM_UP)
    return measure


def race(model: str, args: argparse.Namespace) -> Rates:
    """Engines take turns, so that a noisy neighbour slows them all alike."""
    absent = () if model == args.models[0] else args.first_model_only
    names = [name for name in args.engines if name not in absent]
    engines = {name: started(name, model, args.llama_cpp) for name in names}
    rates: Rates = {name: {} for name in args.workloads}
    for round_ in range(args.rounds):
        for name, results in rates.items():
            for turn, engine in itertools.product(range(TURNS.get(name, 1)), engines):
                if engine not in SLOW or (not turn and round_ < (args.slow_rounds or args.rounds)):
                    rate = engines[engine](workloads.WORKLOADS[name])
                    results.setdefault(engine, []).append(rate)
            print(model, name, results, file=sys.stderr)
    for process in multiprocessing.active_children():  # vLLM's, which this one's end would await.
        process.terminate()
    return rates


def table(results: dict[str, Rates], engines: list[str], hardware: Hardware | None) -> None:
    """With `hardware`, the last column is the first engine's share of the limit for 16 bits."""
    first, *others = engines
    rows = []
    for model, rates in results.items():
        config = read_config(ModelFiles(model).config())
        for name, found in rates.items():
            rate = statistics.median(found[first])
            row = [Path(model).name.removesuffix("-Instruct"), name, spread(found[first])]
            for each in map(found.get, others):
                row.append(f"{spread(each)}, {rate / statistics.median(each):.2f}x" if each else "")
            if hardware:
                row.append(f"{rate / best_rate(hardware, config, workloads.WORKLOADS[name]):.0%}")
            rows.append(row)
    header = ["Model", "Workload", *(TITLES.get(name, name) for name in engines)]
    if hardware:
        reached = "{:.0f} GB/s and {:.0f} GFLOP/s".format(*(each / 1e9 for each in hardware))
        report([*header, "Of the limit"], rows, f"With 16-bit weights. XLA reaches {reached}")
    else:
        report(header, rows, "With 8-bit weights and activations")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--slow-rounds", type=int, help=f"fewer, for {' and '.join(SLOW)}")
    usual = ["single", "batch", "long", "rollout"]
    parser.add_argument("--workloads", nargs="+", choices=workloads.WORKLOADS, default=usual)
    peers = [name for name in ENGINES if name != "maxengine"]
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=peers)
    parser.add_argument("--first-model-only", nargs="+", choices=ENGINES, default=[])
    parser.add_argument("--llama-cpp", type=Path, help="its source, built in its folder `build`")
    parser.add_argument("--out", type=Path, help="a folder for throughput.json and throughput.png")
    args = parser.parse_args()
    if any(name.startswith("llama.cpp") for name in args.engines) and not args.llama_cpp:
        parser.error("Give --llama-cpp, or --engines without it.")
    results, samples = {}, [measure_hardware("float32", 2048)]
    for model in args.models:  # Each in a process of its own, which frees its memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results[model] = pool.submit(race, model, args).result()
        samples.append(measure_hardware("float32", 2048))
    hardware = Hardware(*map(max, zip(*samples, strict=True)))
    title = "{}: {:.1f} GB/s, {:.0f} GFLOP/s".format(machine(), *(x / 1e9 for x in hardware))
    for limit in hardware, None:
        if engines := [name for name in args.engines if (name in EIGHT_BIT) == (limit is None)]:
            table(results, engines, limit)
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        (args.out / "throughput.json").write_text(json.dumps({"machine": title, **results}))
        draw(results, title, args.out / "throughput.png")


if __name__ == "__main__":
    main()
