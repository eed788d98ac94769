"""Output tokens a second, prefill included. Each ratio is the first engine's over another's."""

import argparse
import functools
import statistics
from collections.abc import Callable
from pathlib import Path

from benchmarks import llama_cpp, workloads
from benchmarks.common import MODEL, in_turn, report, spread

IN_PROCESS = {
    "vllm": workloads.through_vllm,
    "vllm-int8": functools.partial(workloads.through_vllm, quantization="int8"),
    "maxengine": workloads.through_maxengine,
    "transformers": workloads.through_transformers,
}
LLAMA_CPP = {"llama.cpp-f16": "f16", "llama.cpp-q8_0": "q8_0"}


def started(name: str, args: argparse.Namespace) -> Callable[[workloads.Workload], float]:
    if name in LLAMA_CPP:
        return llama_cpp.at_its_best(args.llama_cpp, args.model, LLAMA_CPP[name])
    measure = functools.partial(workloads.rate, IN_PROCESS[name](args.model))
    measure(workloads.WARM_UP)
    return measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    usual = ["single", "batch", "long", "rollout"]
    parser.add_argument("--workloads", nargs="+", choices=workloads.WORKLOADS, default=usual)
    names = [*IN_PROCESS, *LLAMA_CPP]
    parser.add_argument("--engines", nargs="+", choices=names, default=["vllm", "transformers"])
    parser.add_argument("--llama-cpp", type=Path, help="its source, built in its folder `build`")
    args = parser.parse_args()
    if LLAMA_CPP.keys() & set(args.engines) and not args.llama_cpp:
        parser.error("Give --llama-cpp.")
    engines, rows = {name: started(name, args) for name in args.engines}, []
    for name in args.workloads:
        workload = workloads.WORKLOADS[name]
        cases = {engine: functools.partial(run, workload) for engine, run in engines.items()}
        ours, *others = in_turn(cases, args.rounds).values()
        ratios = (statistics.median(ours) / statistics.median(rates) for rates in others)
        cells = (f"{spread(rates)}, {x:.2f}x" for rates, x in zip(others, ratios, strict=True))
        rows.append([name, spread(ours), *cells])
        print(*rows[-1], sep=" | ", flush=True)
    report(["Workload", *engines], rows)


if __name__ == "__main__":
    main()
