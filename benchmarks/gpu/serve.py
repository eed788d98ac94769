"""A real `vllm serve` with default flags, under `vllm bench serve`."""

import argparse
import tempfile
import time
from pathlib import Path

from benchmarks.common import report
from benchmarks.gpu import models
from benchmarks.gpu.floor import Case, apart, floor, measure_hardware
from benchmarks.serving import bench_serve
from tests.helpers import servers

LOADS = "1x1000x128", "64x1000x256", "256x128x128", "256x1000x1000"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `vllm serve`.")
    models.add_flags(parser)
    parser.add_argument(
        "--loads", nargs="+", default=LOADS, help="clients x tokens in x tokens out"
    )
    args, flags = parser.parse_known_args()
    values, hardware, rows = models.chosen(args), apart(measure_hardware), []
    with tempfile.TemporaryDirectory() as folder:
        model = models.write_model(Path(folder, "model"), values)
        start = time.perf_counter()
        with servers.serving(model, Path(folder), "--load-format", "dummy", *flags) as server:
            title = f"{args.model}, started in {time.perf_counter() - start:.0f} s. {hardware}"
            for load in args.loads:
                clients, given, new = map(int, load.split("x"))
                result = bench_serve(server, model, clients, given, new)
                decode = floor(values, Case("decode", clients, given + new // 2), hardware)
                prefill = floor(values, Case("prefill", clients, given), hardware)
                most = clients * new / (prefill + (new - 1) * decode)
                rate = result["output_throughput"]
                latencies = (f"{result[f'median_{name}_ms']:.1f}" for name in ("ttft", "itl"))
                rows.append([clients, given, new, f"{rate:.0f}", f"{rate / most:.0%}", *latencies])
    header = "Clients", "In", "Out", "Tokens/s", "Of the limit", "First token, ms", "Next, ms"
    report(header, rows, title)


if __name__ == "__main__":
    main()
