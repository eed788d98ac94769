"""Perplexity beside llama.cpp's for the same bits, by the method of its `llama-perplexity`.

The text is cut into windows of 512 tokens, and the second half of each is scored. It is Python's
own language reference, which every installation has.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import transformers

from benchmarks import llama_cpp
from benchmarks.accuracy import LENGTH, served_logits, token_logprobs
from benchmarks.common import MODELS, report
from benchmarks.four_bit import write_int4
from maxtext_vllm.utils import host

ROUNDED = ["quantization=int8", "quantize_activations=true"]


def theirs(source: Path, weights: Path, text: Path, windows: int) -> float:
    sizes = {"-c": LENGTH, "-b": LENGTH, "--chunks": windows, "-t": host.cpu_threads()}
    command = [source / "build/bin/llama-perplexity", "-m", weights, "-f", text]
    command += [str(part) for pair in sizes.items() for part in pair]
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    (found,) = re.findall(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)
    return float(found)


def ours(model: str, keys: list[str], windows: np.ndarray) -> float:
    each = zip(served_logits(model, keys, windows), windows, strict=True)
    scores = [
        token_logprobs(logits[LENGTH // 2 : -1], ids[LENGTH // 2 + 1 :]) for logits, ids in each
    ]
    return float(np.exp(-np.mean(scores)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODELS[-1])
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="as for `throughput`")
    args = parser.parse_args()
    words = " ".join(topics[name] for name in sorted(topics)).split()
    text = " ".join(word for word in words[: args.windows * LENGTH * 2] if word.isascii())
    ids = transformers.AutoTokenizer.from_pretrained(args.model).encode(text)
    windows = np.array(ids[: args.windows * LENGTH]).reshape(args.windows, LENGTH)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        write_int4(args.model, Path(folder))
        (path := Path(folder, "text.txt")).write_text(text)
        for precision, model, keys in (
            ("f16", args.model, []),
            ("q8_0", args.model, ROUNDED),
            ("q4_0", folder, ROUNDED),
        ):
            weights = llama_cpp.gguf(args.llama_cpp, args.model, precision)
            pair = ours(model, keys, windows), theirs(args.llama_cpp, weights, path, args.windows)
            rows.append([precision, *(f"{x:.3f}" for x in pair), f"{pair[0] / pair[1] - 1:+.2%}"])
    report(["As llama.cpp's", "Ours", "llama.cpp", "Difference"], rows, Path(args.model).name)


if __name__ == "__main__":
    main()
