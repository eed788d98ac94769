"""A decode step through vLLM should cost the same whatever the length limit and the pool's size."""

import functools
import statistics
import time
from typing import Any

from benchmarks.common import MODEL, in_turn, report
from maxtext_vllm.adapters.vllm.decode import start_engine

POOL = 400 << 20
CASES = {
    "--max-model-len 512": (512, POOL),
    "--max-model-len 8192": (8192, POOL),
    "--max-model-len 512, pool x10": (512, 10 * POOL),
}


def step_time(llm: Any) -> float:
    """The mean over one request's decode steps, at a context of about 140."""
    from vllm import SamplingParams

    engine, times = llm.llm_engine, []
    params = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
    engine.add_request("0", {"prompt_token_ids": list(range(100, 228))}, params)
    while engine.has_unfinished_requests():
        engine.step()
        times.append(time.perf_counter())
    return (times[-3] - times[3]) / (len(times) - 6)


def main() -> None:
    engines = {
        name: start_engine({"model": MODEL, "max_model_len": length, "kv_cache_memory_bytes": pool})
        for name, (length, pool) in CASES.items()
    }
    results = in_turn({name: functools.partial(step_time, llm) for name, llm in engines.items()}, 9)
    medians = {name: statistics.median(times) for name, times in results.items()}
    base = next(iter(medians.values()))
    rows = [[name, f"{1e3 * value:.1f}", f"{value / base:.2f}x"] for name, value in medians.items()]
    report(["Engine", "ms a step", "Ratio"], rows)


if __name__ == "__main__":
    main()
