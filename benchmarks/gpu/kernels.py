"""Our Triton kernels, beside the Pallas ones that they are to replace and beside vLLM's.

Each side has a process of its own, and replays one CUDA graph of 32 calls. Results are compared
too. With no GPU, small cases are interpreted and nothing is timed.
"""

import argparse
import importlib
from typing import Any

import numpy as np

from benchmarks.common import report
from benchmarks.gpu import kernel_cases as cases
from benchmarks.gpu.floor import apart
from maxtext_vllm.utils import nvidia

MOST_ERROR = 0.02


def side(module: str, *arguments: Any) -> list[cases.Measured | str]:
    return importlib.import_module(f"benchmarks.gpu.{module}").measure(*arguments)


def error(found: cases.Measured, expected: cases.Measured) -> float:
    return float(np.linalg.norm(found[1] - expected[1]) / np.linalg.norm(expected[1]))


def cell(found: cases.Measured | str, ours: cases.Measured | str) -> str:
    if isinstance(found, str):
        return f"FAILED: {found}"
    timed = not np.isnan(found[0])
    text = f"{1e6 * found[0]:.1f}" if timed else "interpreted"
    if found is ours or isinstance(ours, str):
        return text
    if not error(found, ours) < MOST_ERROR:
        return f"DIFFERS by {error(found, ours):.3f}"
    return f"{text}, {found[0] / ours[0]:.2f}x" if timed else "the same result"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", nargs="+", choices=cases.CASES, default=list(cases.CASES))
    names = parser.parse_args().kernels
    chosen = [case for n in names for case in cases.CASES[n]] if nvidia.expected() else cases.TINY
    ported = [case for case in chosen if isinstance(case, cases.Attention | cases.Experts)]
    triton = apart(side, "our_kernels", "triton", chosen)
    pallas = dict(zip(ported, apart(side, "our_kernels", "pallas", ported), strict=True))
    peers = apart(side, "vllm_kernels", chosen)
    rows = [
        [
            case,
            cell(ours, ours),
            cell(pallas[case], ours) if case in pallas else "",
            cell(peer, ours),
        ]
        for case, ours, peer in zip(chosen, triton, peers, strict=True)
    ]
    title = "Microseconds, and that time over our Triton kernel's"
    report(["Kernel", "Ours in Triton", "Ours in Pallas", "vLLM's or torch's"], rows, title)
    if any(word in str(rows) for word in ("FAILED", "DIFFERS")):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
