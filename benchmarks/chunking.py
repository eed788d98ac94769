"""The longest gap between a running stream's tokens while a 2,048-token prompt arrives."""

import functools
import statistics
import time

import numpy as np

from benchmarks.common import MODEL, in_turn, report
from maxtext_vllm import ExistingPrefix, MaxEngine, initialize

LENGTH = 2048


def main() -> None:
    config = initialize(hf_model_name=MODEL, max_target_length=LENGTH + 8, use_chunked_prefill=True)
    engine, rng = MaxEngine(config), np.random.default_rng(0)
    _, params, _ = engine.aot_compile(engine.load_params())
    prefill = functools.partial(engine.prefill, params=params)

    def longest_gap(size: int) -> float:
        prompt, existing = rng.integers(100, 30_000, LENGTH), None
        running, _ = prefill(padded_tokens=prompt, true_length=32)
        state, times = engine.insert(running, engine.init_decode_state(), 0), [time.perf_counter()]
        for end in range(size, LENGTH + 1, size):
            chunk = prompt[end - size : end]
            prefix, _ = prefill(padded_tokens=chunk, true_length=size, existing_prefix=existing)
            existing = ExistingPrefix(prefix["cache"], prompt[:end])
            state, _ = engine.generate(params, state)
            times.append(time.perf_counter())
        return float(np.diff(times).max())

    cases = {str(size): functools.partial(longest_gap, size) for size in (LENGTH, 256, 64)}
    gaps = {size: statistics.median(values) for size, values in in_turn(cases, 3).items()}
    rows = [[size, f"{gap:.2f}", f"{gaps[str(LENGTH)] / gap:.1f}x"] for size, gap in gaps.items()]
    report(["Chunk", "Longest gap, s", "Shorter by"], rows)


if __name__ == "__main__":
    main()
