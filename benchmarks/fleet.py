"""Real servers with KV offload, and with prefill apart from decode, against a plain one."""

import argparse
import contextlib
import functools
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.common import MODELS, downloaded, in_turn, report, timed
from tests.helpers import servers, transfers

CONVERSATIONS, LENGTH = 16, 2000
FLAGS = "--max-model-len 2304 --max-num-seqs 4 --max-num-batched-tokens 512".split()
RANDOM = np.random.default_rng(0)


def words(count: int) -> list[int]:
    return RANDOM.integers(1000, 20_000, count).tolist()


def turn(server: servers.Server, prompt: list[int]) -> tuple[float, list[int]]:
    """The seconds to the first token, and the answer."""
    start, tokens, first = time.perf_counter(), [], 0.0
    asked = {"max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
    for event in transfers.events(server, prompt=prompt, **asked):
        first = first or time.perf_counter() - start
        tokens += event["choices"][0]["token_ids"]
    return first, tokens


def offload(model: Path, root: Path, later_turns: int) -> None:
    flags = [*FLAGS, "--num-gpu-blocks-override", str(CONVERSATIONS * LENGTH // 4 // 16)]
    (root / "offload").mkdir()
    with (
        servers.serving(model, root, *flags) as plain,
        servers.serving(model, root / "offload", *flags, "--kv-offloading-size", "3") as ours,
    ):
        both = {"Without": plain, "With offload": ours}
        firsts, laters = ({name: [] for name in both} for _ in range(2))
        conversations, same = [words(LENGTH) for _ in range(CONVERSATIONS)], True
        for times, some in (firsts, conversations), (laters, conversations[:later_turns]):
            for index, tokens in enumerate(some):
                answers = []
                for name in list(both)[:: 1 if index % 2 else -1]:
                    start = time.perf_counter()
                    first, answer = turn(both[name], tokens)
                    times[name].append(first if times is laters else time.perf_counter() - start)
                    answers.append(answer)
                same &= answers[0] == answers[1]
                tokens += answers[0] + words(20)

        def decode(server: servers.Server) -> float:
            asked = {"prompt": [words(32) for _ in range(4)], "max_tokens": 64, "ignore_eos": True}
            return timed(lambda: server.complete(**asked))

        decodes = in_turn({name: functools.partial(decode, s) for name, s in both.items()}, 15)
    rows = []
    for title, times in {
        "A later turn's first token": laters,
        "No hit: a first turn": firsts,
        "No hit: 4 streams of 64 tokens": decodes,
    }.items():
        ratio = statistics.median(np.divide(*times.values()))
        rows.append(
            [title, *(f"{statistics.median(x):.2f}" for x in times.values()), f"{ratio:.3g}x"]
        )
    title = f"Offload, which gave {'the same' if same else 'OTHER'} tokens"
    report(["Seconds", *both, "Speed with offload"], rows, title)


def gaps(server: servers.Server) -> tuple[float, float]:
    """A stream's median gap, and its longest while a long prompt is answered."""
    prompt, span, times = words(LENGTH), [], []

    def arrive() -> None:
        span.append(time.perf_counter())
        server.complete(prompt=prompt, max_tokens=1)
        span.append(time.perf_counter())

    other = threading.Thread(target=arrive)
    for _ in transfers.events(server, prompt=words(16), max_tokens=2000, ignore_eos=True):
        times.append(time.perf_counter())
        if len(times) == 40:
            other.start()
        if len(span) == 2 and times[-3] > span[1]:
            break
    other.join()
    between = np.diff(times)
    return float(np.median(between)), float(between[39:].max())


@contextlib.contextmanager
def on_core(core: int) -> Iterator[None]:
    """Holds the processes that start meanwhile to one core."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {sorted(cores)[core]})
    yield
    os.sched_setaffinity(0, cores)


def apart(model: Path, root: Path, rounds: int) -> None:
    port = transfers.free_port()
    with contextlib.ExitStack() as stack:
        sides = []
        for core, role in enumerate(("kv_producer", "kv_consumer")):
            with on_core(core):
                side = transfers.with_role(model, root, role, port, *FLAGS, ready=False)
                sides.append(stack.enter_context(side))
        for side in sides:
            servers.await_health(side)
        with on_core(0):
            routed = stack.enter_context(transfers.router(root, *sides))
            # With no router, the decode server is a single server.
            cases = {"Prefill apart from decode": routed, "A single server": sides[1]}
            rows = []
            for name, server in cases.items():
                measured = [gaps(server) for _ in range(rounds if server is routed else 1)]
                usual, longest = np.array(measured).T
                ratios = ", ".join(f"{each:.1f}x" for each in longest / usual)
                rows.append(
                    [name, f"{1e3 * np.median(usual):.0f}", f"{1e3 * longest.max():.0f}", ratios]
                )
        assert "computed again" not in sides[1].log
    header = ["", "Usual gap, ms", "Longest, ms", "Longest over usual, in each round"]
    report(header, rows, "A stream while a prompt arrives")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODELS[1])
    parser.add_argument("--parts", nargs="+", default=["offload", "apart"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for part in args.parts:
        with tempfile.TemporaryDirectory() as root:
            {"offload": offload, "apart": apart}[part](
                downloaded(args.model), Path(root), args.rounds
            )


if __name__ == "__main__":
    main()
