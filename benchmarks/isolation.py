"""A plain request's time in a real `vllm serve`, while another client repeats a costly grammar."""

import argparse
import itertools
import statistics
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from benchmarks.common import MODEL, report
from tests.helpers import servers

_NESTED = r"(\w{1,20}\s?){1,100}"
_CROWDED = {"properties": {f"p{n}": {} for n in range(300)}, "minProperties": 100}
GRAMMARS: dict[str, dict[str, Any]] = {
    "an ordinary regex": {"regex": "[a-z ]+"},
    "nested repetition": {"regex": _NESTED},
    "the same, as a pattern": {"json": {"type": "string", "pattern": f"^{_NESTED}$"}},
    "the same, in EBNF": {"grammar": 'root ::= (w " "?){1,100}\nw ::= [a-z]{1,20}'},
    "ambiguous EBNF": {"grammar": "root ::= root root | [a-z ]"},
    "ambiguous Lark": {"grammar": "start: s\ns: s s | /[a-z ]/"},
    "a million fixed letters": {"regex": "(a{1000}){1000}"},
    "a schema that never compiles": {"json": _CROWDED},
}


def plain_seconds(server: servers.Server) -> float:
    start = time.perf_counter()
    server.complete(prompt="Once upon a time", max_tokens=64, ignore_eos=True)
    return time.perf_counter() - start


def beside(server: servers.Server, grammar: dict[str, Any], rounds: int) -> tuple[list[float], str]:
    """The plain request's times, and the other client's statuses."""
    done = threading.Event()
    statuses = set()

    def repeat() -> None:
        options = {"prompt": "Write:", "max_tokens": 64, "structured_outputs": grammar}
        for seed in itertools.count():
            statuses.add(server.ask("v1/completions", seed=seed, **options)[0])
            if done.wait(0.05):
                return

    client = threading.Thread(target=repeat)
    client.start()
    times = [plain_seconds(server) for _ in range(rounds)]
    done.set()
    client.join()
    return times, ", ".join(map(str, sorted(statuses)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    flags = "--max-model-len 256 --max-num-seqs 4 --max-num-batched-tokens 32".split()
    with (
        tempfile.TemporaryDirectory() as root,
        servers.serving(MODEL, Path(root), *flags) as server,
    ):
        rows = []
        for name, grammar in GRAMMARS.items():
            alone = statistics.median(plain_seconds(server) for _ in range(3))
            times, statuses = beside(server, grammar, rounds)
            ratios = (f"{each / alone:.2f}" for each in (statistics.median(times), max(times)))
            rows.append([name, statuses, *ratios])
    report(["Beside", "That client's status", "Median", "Slowest"], rows)


if __name__ == "__main__":
    main()
