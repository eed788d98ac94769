"""The paged step against float32 transformers, on 2,048 positions of English: the licence."""

import argparse
from pathlib import Path

import numpy as np
import torch
import transformers
from scipy.special import log_softmax

from benchmarks.common import MODEL, report
from maxtext_vllm import initialize
from maxtext_vllm.runtime.batching import SequenceChunk
from maxtext_vllm.runtime.model_runner import Limits, ModelRunner
from maxtext_vllm.sharding import serving_mesh
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.load import configured_weights

LENGTH, TEXTS = 512, 4
CASES = {
    "default": [],
    "int8 weights": ["quantization=int8"],
    "FP8 weights": ["quantization=fp8"],
    "int8 cache": ["quantize_kvcache=1"],
    "FP8 cache": ["quantize_kvcache=1", "kv_quant_dtype=fp8"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    name = parser.parse_args().model
    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    ids = transformers.AutoTokenizer.from_pretrained(name).encode(text)
    starts = np.linspace(0, len(ids) - LENGTH - 1, TEXTS).astype(int)
    windows = np.array([ids[start : start + LENGTH + 1] for start in starts])

    def scores(logits: np.ndarray) -> tuple[np.ndarray, float]:
        logps = np.take_along_axis(log_softmax(logits, axis=-1), windows[:, 1:, None], axis=-1)
        return logits.argmax(-1), float(np.exp(-logps.mean()))

    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        best, perplexity = scores(reference(torch.tensor(windows[:, :-1])).logits.numpy())
    rows = [["transformers", "", f"{perplexity:.3f}", ""]]
    for title, keys in CASES.items():
        settings = initialize(["", *keys])
        source = configured_weights(ModelFiles(name), settings)
        limits = Limits(max_length=LENGTH, max_sequences=1, max_tokens=LENGTH)
        runner = ModelRunner.build(source, serving_mesh(), limits, settings, progress=False)
        pages = list(range(LENGTH // runner.page_size))
        runner.kv_cache.allocate(len(pages))
        passes = (runner.forward([SequenceChunk(window[:-1], 0, pages)]) for window in windows)
        logits = [np.vstack([x for _, x in runner.logits(p, range(LENGTH))]) for p in passes]
        top, ours = scores(np.array(logits))
        rows.append(
            [title, f"{(top == best).mean():.2%}", f"{ours:.3f}", f"{ours / perplexity - 1:+.2%}"]
        )
    report(["", "Top-1 agreement", "Perplexity", "Change"], rows, Path(name).name)


if __name__ == "__main__":
    main()
