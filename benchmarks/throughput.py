"""Output tokens a second through vLLM with default flags, beside transformers in float32."""

import argparse
import functools
import statistics

from benchmarks import workloads
from benchmarks.common import MODEL, in_turn, report, spread

ENGINES = {
    "vllm": workloads.through_vllm,
    "transformers": workloads.through_transformers,
    "maxengine": workloads.through_maxengine,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--workloads", nargs="+", choices=workloads.WORKLOADS, default=list(workloads.WORKLOADS)
    )
    parser.add_argument(
        "--engines",
        nargs=2,
        choices=ENGINES,
        default=["vllm", "transformers"],
        help="the first over the second",
    )
    args = parser.parse_args()
    engines = {name: ENGINES[name](args.model) for name in args.engines}
    for generate in engines.values():
        workloads.rate(generate, workloads.WARM_UP)
    rows = []
    for name in args.workloads:
        workload = workloads.WORKLOADS[name]
        cases = {
            engine: functools.partial(workloads.rate, run, workload)
            for engine, run in engines.items()
        }
        first, second = in_turn(cases, args.rounds).values()
        ratio = statistics.median(first) / statistics.median(second)
        rows.append([name, spread(first), spread(second), f"{ratio:.2f}x"])
    report(["Workload", *engines, "Ratio"], rows)


if __name__ == "__main__":
    main()
