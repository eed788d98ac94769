"""Measures every CPU table of docs/performance.md, and writes them and the chart there."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import MODEL, TABLES, machine

PAGE = Path(__file__).parents[1] / "docs/performance.md"
_PEERS = "vllm llama.cpp-f16 transformers tunix maxengine vllm-w8a8 llama.cpp-q8_0 vllm-int8"
# Each benchmark's flags. Its tables go between the page's two comments that have its name.
BENCHMARKS = {
    "throughput": (
        f"--engines {_PEERS} --first-model-only transformers tunix maxengine vllm-int8 --rounds 3 "
        "--slow-rounds 1 --llama-cpp {llama_cpp} --out {folder}"
    ),
    "four_bit": "--rounds 9 --llama-cpp {llama_cpp}",
    "chunking": "",
    "serving": f"--models {MODEL} --rounds 1",
    "isolation": "",
    "fleet": "",
    "images": "--llama-cpp {llama_cpp}",
    "sparse": "",
    "speculation": "--drafts ngram-5 135M --rounds 3",
    "train_step": "--trl {trl}",
    "lora": "--rounds 3",
    "rl": "--threads --rounds 3",
    "overlap": "",
    "supervised": "--trl {trl}",
    "large_data": "",
    "load_memory": "",
    "accuracy": "",
    "perplexity": "--llama-cpp {llama_cpp}",
}


def with_section(page: str, name: str, text: str) -> str:
    pattern = re.compile(f"(<!-- {name} -->\n).*?(<!-- /{name} -->)", re.DOTALL)
    page, count = pattern.subn(lambda found: f"{found[1]}{text.strip()}\n{found[2]}", page)
    if count != 1:
        raise ValueError(f"{PAGE.name} must have one place for {name}, and has {count}.")
    return page


def measure(name: str, folder: Path, peers: argparse.Namespace) -> str:
    """Each runs in a process of its own. One that `folder` already holds is not run again."""
    done = folder / f"{name}.md"
    if not done.exists():
        partial = done.with_suffix(".partial")
        partial.write_text("")
        flags = [each.format(folder=folder, **vars(peers)) for each in BENCHMARKS[name].split()]
        command = [sys.executable, "-m", f"benchmarks.{name}", *flags]
        subprocess.run(command, env=os.environ | {TABLES: str(partial)}, check=True)
        partial.rename(done)
    return done.read_text()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="as for `throughput`")
    parser.add_argument("--trl", type=Path, required=True, help="as for `train_step`")
    parser.add_argument("--resume", type=Path, help="the folder of a run that was cut short")
    args = parser.parse_args()
    folder = (args.resume or Path(tempfile.mkdtemp(prefix="benchmarks-"))).resolve()
    print(f"If this run is cut short, go on with --resume {folder}", flush=True)
    tables = {name: measure(name, folder, args) for name in BENCHMARKS}
    page = PAGE.read_text()
    for name, text in {"machine": f"The machine: {machine()}.", **tables}.items():
        page = with_section(page, name, text)
    PAGE.write_text(page)
    shutil.copy(folder / "throughput.png", PAGE.parent)


if __name__ == "__main__":
    main()
